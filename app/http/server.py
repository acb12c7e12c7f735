"""Listens, and runs uvicorn with the settings that a streaming proxy needs."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ssl import SSLContext

import uvicorn
from starlette.types import ASGIApp

from app.http.protocol import GuardedProtocol
from app.settings import Settings, SettingsError

_BACKLOG = 4096
_ADVICE = {
    errno.EADDRINUSE: "the port is in use. Stop what has it, or choose another with --listen",
    errno.EADDRNOTAVAIL: "this machine has no such address. Try 127.0.0.1, or 0.0.0.0 for all",
    errno.EACCES: "ports below 1024 need privileges. Choose another with --listen",
}


def listen(settings: Settings) -> socket.socket:
    address = settings.listen
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (address.host, address.port),
            family=family,
            backlog=_BACKLOG,
            dualstack_ipv6=address.host == "::",
        )
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, error.strerror)
        raise SettingsError(f"listen: cannot use {address.authority}: {advice}") from None
    # Connections inherit these. They end those whose client vanished or reads nothing.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(int(settings.timeouts.stall + 30) * 1000, 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: SSLContext | None):
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                http=GuardedProtocol,
                ssl_context_factory=(lambda *_: tls) if tls else None,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,  # else any local caller could pick its own address
                backlog=_BACKLOG,
                timeout_keep_alive=120,  # above clients' own, so that reuse never races a close
                timeout_graceful_shutdown=2,
            )
        )

    @property
    def has_connections(self) -> bool:
        return bool(self.server_state.connections)

    def stop_accepting(self) -> None:
        """Another process that has the socket goes on, and gets the connections that wait."""
        for server in self.servers:
            server.close()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Left to the caller: uvicorn would stop listening first, and `/readyz` must answer."""
        yield
