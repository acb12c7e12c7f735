"""`corral restart`: starts the installed version, and hands it the listening socket.

The new process's standard error is a pipe to the old one until it serves, so that the old one can
say why it did not. Later releases must go on accepting this variable and this line.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from app.protocol.errors import ApiError

_VARIABLE, _READY = "_CORRAL_HANDOVER", b"corral: serving on the inherited socket\n"
_STARTS_WITHIN = 45.0


class Inheritance(NamedTuple):
    listen: str
    """The setting for which the socket was opened."""
    listener: int
    stderr: int

    def take_socket(self, listen: str) -> socket.socket | None:
        """None if the setting has changed since."""
        listener = socket.socket(fileno=self.listener)
        listener.set_inheritable(False)
        if listen != self.listen:
            listener.close()
        return listener if listen == self.listen else None

    def report_ready(self) -> None:
        os.write(sys.stderr.fileno(), _READY)
        os.dup2(self.stderr, sys.stderr.fileno())
        os.close(self.stderr)


def inheritance() -> Inheritance | None:
    text = os.environ.pop(_VARIABLE, None)
    return Inheritance(*json.loads(text)) if text else None


async def start_successor(listen: str, listener: socket.socket) -> int:
    """Returns its process ID once it serves. Otherwise it is gone, and this raises ApiError."""
    if obstacle := _obstacle():
        raise ApiError(409, obstacle)
    given = Inheritance(listen, listener.fileno(), os.dup(sys.stderr.fileno()))
    try:
        # Not asyncio's subprocess, which would kill it when this process ends.
        successor = await asyncio.to_thread(
            subprocess.Popen,
            [sys.executable, *sys.orig_argv[1:]],
            env=os.environ | {_VARIABLE: json.dumps(given)},
            pass_fds=(given.listener, given.stderr),
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        raise _not_started(f"{sys.executable}: {error.strerror}") from None
    finally:
        os.close(given.stderr)
    said = await _first_words(successor)
    with suppress(OSError):  # its terminal may have been closed
        os.write(sys.stderr.fileno(), said.replace(_READY, b""))
    if _READY not in said:
        await asyncio.to_thread(successor.wait)
        lines = said.decode(errors="replace").strip().splitlines()
        told = next((n for n, each in enumerate(lines) if each.startswith("corral: ")), -1)
        raise _not_started("\n".join(lines[told:]).removeprefix("corral: ") or "it said nothing")
    _tell_systemd(f"MAINPID={successor.pid}")
    return successor.pid


async def _first_words(successor: "subprocess.Popen[bytes]") -> bytes:
    pipe = successor.stderr
    assert pipe
    reading = asyncio.ensure_future(asyncio.to_thread(pipe.read))
    try:
        await asyncio.wait([reading], timeout=_STARTS_WITHIN)
    finally:
        if is_late := not reading.done():
            successor.kill()
    with pipe:
        return await reading + is_late * f"\nit took over {_STARTS_WITHIN:g}s".encode()


def _obstacle() -> str:
    if os.environ.get("CORRAL_IMAGE") or os.getpid() == 1:
        return (
            "a container ends with its first process. To refuse nobody, run two replicas and"
            " restart one at a time; see docs/cluster.md"
        )
    if os.name != "posix":
        return "this system cannot hand a socket to another process; stop Corral and start it again"
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()) and "NOTIFY_SOCKET" not in os.environ:
        return (
            "systemd would stop the new process with the old. Add NotifyAccess=main to the unit,"
            " and restart it once with systemctl"
        )
    return ""


def _not_started(why: str) -> ApiError:
    return ApiError(500, f"the new process could not start, so the old one carries on: {why}")


def _tell_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
            notices.sendto(message.encode(), address.replace("@", "\0", address[0] == "@"))
