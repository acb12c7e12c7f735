"""A real Valkey or Redis server, for the cluster's tests and benchmark."""

import socket
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

from simulator.processes import Process, free_port


class Valkey:
    def __init__(self, binary: str, folder: Path):
        self._port = free_port()
        self._command = [
            binary,
            "--bind",
            "127.0.0.1",
            "--port",
            str(self._port),
            "--dir",
            str(folder),
        ]
        self.url = f"redis://127.0.0.1:{self._port}"
        self.start()

    def start(self) -> None:
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        self.process = Process([*self._command, *durable], stdout=DEVNULL)
        for _ in range(1000):
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as link:
                link.sendall(b"PING\r\n")
                if link.recv(99).startswith(b"+PONG"):
                    return
            time.sleep(0.02)
        self.kill()
        raise RuntimeError(f"{self._command[0]} did not start")

    def kill(self) -> None:
        self.process.kill()
