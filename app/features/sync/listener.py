"""Opens a port for one copy, on the addresses by which its backends can reach this machine."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from app.protocol.errors import ApiError
from app.scheduling.state import Backend
from app.settings.schema import SyncSettings

_ANY = "0.0.0.0"
ADVICE = "set sync.url to an address of Corral's that it can reach, and open that port"


@asynccontextmanager
async def listening(
    handler: Handler, backends: Iterable[Backend], settings: SyncSettings
) -> AsyncIterator[dict[Backend, str]]:
    """Gives the `host:port` at which each backend should look for it.

    Port 80 is left out, which is the only way to a name that Windows can store.
    """
    listen, url = settings.listen, settings.url
    port = next((each.port for each in (listen, url) if each), 0)
    with ExitStack() as stack:
        sockets: dict[str, socket.socket] = {}
        authorities = {}
        for backend in backends:
            host = listen.host if listen else _ANY if url else await _own_address(backend)
            if host not in sockets:
                sockets[host] = stack.enter_context(_bind(host, port))
            if url:
                authorities[backend] = url.authority
            else:
                own = await _own_address(backend) if host == _ANY else host
                authorities[backend] = f"{own}:{sockets[host].getsockname()[1]}"

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await runner.setup()
        try:
            for each in sockets.values():
                await web.SockSite(runner, each).start()
            yield {backend: each.removesuffix(":80") for backend, each in authorities.items()}
        finally:
            await runner.cleanup()


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except OSError as error:
        problem = f"cannot listen on {host}:{port} for the copy ({error.strerror})"
        raise ApiError(500, f"{problem}; set sync.listen") from None


async def _own_address(backend: Backend) -> str:
    """Connecting a UDP socket sends nothing. IPv4, since a model's name cannot hold IPv6."""
    url = backend.settings.url
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            url.host, url.port, family=socket.AF_INET
        )
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(found[0][4])
            return str(probe.getsockname()[0])
    except OSError:
        raise ApiError(502, f"{backend.name} has no IPv4 route to Corral; {ADVICE}") from None
