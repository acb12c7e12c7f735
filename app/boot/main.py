"""Runs the proxy until a signal stops it."""

import asyncio
import gc
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from app import __version__
from app.boot import handover, image
from app.boot.core import Core
from app.boot.proxy import Proxy, log_warnings
from app.http import descriptors
from app.http.server import listen
from app.protocol.errors import ApiError
from app.settings import Settings, SettingsError
from app.telemetry.logs import configure_logs, log


async def serve(load: Callable[[], Settings]) -> None:
    settings, is_in_image = load(), os.environ.get("CORRAL_IMAGE")
    if is_in_image and "backends" not in settings.model_fields_set:
        raise SettingsError("a container has no local Ollama; name yours in CORRAL_BACKENDS")
    configure_logs(settings.log)
    log_warnings(settings.warnings)
    if warning := descriptors.warning():
        log.warning("%s", warning)
    inherited = handover.inheritance()
    listener = (inherited and inherited.take_socket(settings.listen.authority)) or listen(settings)
    proxy = Proxy(settings, load)
    stop = proxy.should_stop

    async def reload() -> None:
        with suppress(ApiError):  # it is in the log, and there is nobody else to tell
            await proxy.reload()

    for name in ("SIGINT", "SIGTERM"):
        _on_signal(name, lambda: (proxy.force_stop if stop.is_set() else stop).set())
    _on_signal("SIGHUP", lambda: proxy.core.spawn(reload()))

    async with proxy.serving(listener, is_successor=inherited is not None):
        gc.freeze()  # what exists by now lives for ever, and need not be scanned again and again
        gc.set_threshold(20_000, 2, 10)  # only failed requests leave cycles to collect
        gc.enable()
        scheme = "https" if settings.tls.cert else "http"
        address = replace(settings.listen, scheme=scheme, port=listener.getsockname()[1]).url
        if is_in_image:
            image.announce(address)
        log.info(
            "Corral %s is listening on %s; status at %s/corral/", __version__, address, address
        )
        if inherited:
            inherited.report_ready()
        proxy.core.spawn(_advise_if_none_up(proxy.core))
        await stop.wait()
        proxy.core.reporter.flush()
        log.info("stopping once accepted work is done; signal again to stop now")


async def _advise_if_none_up(core: Core) -> None:
    await core.monitor.settle()
    if not core.pool.is_any_up:
        log.warning(
            "no backend is up. Start Ollama, or name your servers: `corral serve gpu-1 gpu-2`, or"
            " `make run BACKENDS=gpu-1,gpu-2`. To try Corral without Ollama, run `make demo`."
        )


def _on_signal(name: str, action: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    if number := getattr(signal, name, None):  # Windows has no SIGHUP
        try:
            loop.add_signal_handler(number, action)
        except NotImplementedError:  # Windows loops take no signal handlers
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(action))
