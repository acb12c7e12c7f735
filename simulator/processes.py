"""Starts simulated fleets and Corral as processes of their own."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from random import SystemRandom
from typing import Any

import httpx

from simulator.spec import Spec

ROOT = Path(__file__).parent.parent


class Process:
    """With its children, since killing Ollama alone would orphan its runners."""

    def __init__(self, command: Sequence[str | Path], **options: Any):
        self.popen = subprocess.Popen(command, start_new_session=True, **options)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self) -> None:
        if self.popen.returncode is None:
            self.signal(9)
        self.popen.__exit__(None, None, None)

    def peak_megabytes(self) -> float:
        return (
            int(Path(f"/proc/{self.popen.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            / 1000
        )

    def wait_for(self, url: str, timeout: float = 60) -> None:
        deadline = time.monotonic() + timeout
        while self.popen.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if httpx.get(url, trust_env=False, verify=False).status_code < 500:
                    return
            time.sleep(0.03)
        self.kill()
        raise RuntimeError(f"{self.popen.args!r} never answered {url}")


class SimulatedFleet(Process):
    def __init__(self, specs: Sequence[Spec]):
        pipe = subprocess.PIPE
        super().__init__([sys.executable, "-m", "simulator"], cwd=ROOT, stdin=pipe, stdout=pipe)
        assert self.popen.stdin
        assert self.popen.stdout
        self.popen.stdin.write(json.dumps([asdict(spec) for spec in specs]).encode() + b"\n")
        self.popen.stdin.flush()
        self.urls: list[str] = json.loads(self.popen.stdout.readline())


class CorralProcess(Process):
    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, object],
        wait_for: str = "/readyz",
        wrapper: Sequence[str] = (),
    ):
        listen = str(settings.get("listen") or f"127.0.0.1:{free_port()}")
        listen = f"127.0.0.1:{listen}" if listen.isdigit() else listen
        self.url = f"{'https' if settings.get('tls') else 'http'}://{listen}"
        self.config = folder / f"corral-{listen.rpartition(':')[2]}.yaml"
        self.log = self.config.with_suffix(".log")
        self.config.write_text(json.dumps({**settings, "listen": listen}))
        command = [*wrapper, sys.executable, "-m", "app", "serve", "--config", str(self.config)]
        with self.log.open("ab") as log:
            variables = os.environ | {"PYTHONPATH": str(ROOT), "XDG_DATA_HOME": str(folder)}
            super().__init__(command, cwd=folder, stderr=log, env=variables)
        self.wait_for(self.url + wait_for)


def find_program(*names: str) -> str | None:
    folders = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"], "/usr/sbin"])
    return next(filter(None, (shutil.which(name, path=folders) for name in names)), None)


def free_port() -> int:
    """Below the range that the kernel hands out, so that it stays free across a restart."""
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := SystemRandom().randrange(15000, 32000)))
            return port
