"""Wires the proxy together, and runs it until a signal stops it."""

import asyncio
import gc
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from app import __version__
from app.access.limits import Limits
from app.api.front import Front, RouteHandler
from app.api.inference import Inference
from app.api.listings import Listings
from app.api.models import Models
from app.api.own import maintenance_routes, own_app, watching_routes
from app.api.server import Server, listen
from app.api.status import Status
from app.core import Core
from app.fleet.blobs import Blobs
from app.fleet.changes import Changes
from app.ollama.errors import ApiError
from app.ollama.routes import Kind
from app.settings import Settings, SettingsError
from app.telemetry.logs import configure_logs, log

_NEED_RESTART = ("listen",)


class Proxy:
    def __init__(self, settings: Settings, load: Callable[[], Settings]):
        self._load = load
        self._reloading = asyncio.Lock()
        self.hurry = asyncio.Event()
        """Set it to stop waiting for accepted work."""
        self.core = core = Core(settings)

        status = Status(core.scheduler, core.reporter)
        status.contributors.append(core.membership.add_to_status)
        own = own_app(
            watching_routes(core.scheduler, core.catalog, status, core.metrics),
            maintenance_routes(core.scheduler, self.reload),
        )
        inference = Inference(core.relay, core.buffers, Limits())
        changes, blobs = (
            Changes(core.client, core.monitor, core.live),
            Blobs(core.client, core.live),
        )
        handlers: dict[Kind, RouteHandler] = dict.fromkeys(Kind, inference.handle) | {
            Kind.LISTING: Listings(core.roster, core.monitor, core.catalog).handle,
            Kind.MANAGE: Models(core.roster, core.monitor, changes, blobs, core.buffers).handle,
        }
        self.front = Front(core.live, handlers, own, core.reporter)

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        """Leaving the block stops the proxy cleanly."""
        server = Server(self.front)
        async with self.core.running():
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                await self.front.finish(self.hurry)
                server.should_exit = True
                await serving

    async def reload(self) -> list[str]:
        """Returns the settings that have changed but need a restart."""
        async with self._reloading:
            try:
                settings = await asyncio.to_thread(self._load)
            except SettingsError as error:
                log.error("the old settings stay: %s", error)
                raise ApiError(400, f"the old settings stay: {error}") from None
            live = self.core.live
            kept = {
                name: getattr(live.settings, name)
                for name in _NEED_RESTART
                if getattr(settings, name) != getattr(live.settings, name)
            }
            if settings.log != live.settings.log:
                configure_logs(settings.log)
            live.settings = settings.model_copy(update=kept)
            await self.core.apply_settings()
        log.info("settings reloaded%s", "".join(f"; {name} needs a restart" for name in kept))
        return list(kept)


async def serve(load: Callable[[], Settings]) -> None:
    settings = load()
    configure_logs(settings.log)
    listener, proxy, stop = listen(settings), Proxy(settings, load), asyncio.Event()

    async def reload() -> None:
        with suppress(ApiError):  # it is in the log, and there is nobody else to tell
            await proxy.reload()

    for name in ("SIGINT", "SIGTERM"):
        _on_signal(name, lambda: (proxy.hurry if stop.is_set() else stop).set())
    _on_signal("SIGHUP", lambda: proxy.core.spawn(reload()))

    async with proxy.serving(listener):
        gc.freeze()  # what exists by now lives for ever, and need not be scanned again and again
        address = settings.listen.url.rpartition(":")[0] + f":{listener.getsockname()[1]}"
        log.info(
            "Corral %s is listening on %s; status at %s/corral/", __version__, address, address
        )
        proxy.core.spawn(_advise_if_none_up(proxy.core))
        await stop.wait()
        log.info("stopping once accepted work is done; signal again to stop now")


async def _advise_if_none_up(core: Core) -> None:
    await core.monitor.settle()
    if not core.roster.is_any_up:
        log.warning(
            "no backend is up. Start Ollama, or name your servers: `corral serve gpu-1 gpu-2`, or"
            " `make run BACKENDS=gpu-1,gpu-2`. To try Corral without Ollama, run `make demo`."
        )


def _on_signal(name: str, action: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    if number := getattr(signal, name, None):  # Windows has no SIGHUP
        try:
            loop.add_signal_handler(number, action)
        except NotImplementedError:  # nor this
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(action))
