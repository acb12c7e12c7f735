"""Copies a model from one backend to others, keeping its digest.

The source pushes it under a temporary name. Each target pulls that name, which needs only the
manifest since it has the layers by then, and only then gives it the real name. So a copy that fails
leaves the old version as it was.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from time import monotonic

from app.features.sync.intentions import Hold, Intentions, Superseded
from app.features.sync.listener import ADVICE, listening
from app.features.sync.plan import Copy
from app.features.sync.registry import Registry
from app.fleet.blobs import Blobs
from app.fleet.changes import Report, changing_build
from app.fleet.fanout import on_each, results_on_each
from app.fleet.monitor import Monitor
from app.protocol.changes import own_change
from app.protocol.errors import ApiError
from app.protocol.names import is_temporary, parse_name
from app.protocol.replies import InvalidReply, ReportedError
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.telemetry.logs import log
from app.upstream.drivers import Drivers
from app.upstream.errors import ErrorReply, UpstreamError

_CONTACT_WITHIN = 10.0
"""A firewall that drops packets would otherwise keep a backend trying for minutes."""
_CLEAN_UP_WITHIN = 3.0
_WINDOWS_FOLDER = re.compile(r"\\manifests\\[^\\:]+:\d")


class Copier:
    def __init__(
        self,
        scheduler: Scheduler,
        monitor: Monitor,
        drivers: Drivers,
        blobs: Blobs,
        settings: SettingsRef,
        intentions: Intentions,
        hold: Hold,
    ):
        self._scheduler = scheduler
        self._monitor = monitor
        self._drivers = drivers
        self._blobs = blobs
        self._settings = settings
        self._intentions = intentions
        self._hold = hold
        self._lock = asyncio.Lock()
        self.running: Copy | None = None
        self.bytes_done: dict[str, int] = {}
        """Of the running copy, by layer."""

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Hold it to copy or clean up. One replica has it at a time."""
        async with self._lock, self._hold("sync"):
            yield

    async def copy(self, copy: Copy, report: Report) -> dict[Backend, ApiError | None]:
        """Returns each target's failure."""
        registry = Registry(self._blobs, copy.targets, copy.info.digest)
        backends = [copy.source, *copy.targets]
        names: dict[Backend, str] = {}
        self.running, self.bytes_done = copy, {}
        try:
            async with (
                aclosing(registry),
                listening(registry.handle, backends, self._settings.current.sync) as places,
            ):
                names = {backend: registry.model_name(place) for backend, place in places.items()}
                results = await self._transfer(copy, registry, names, report)
        except ApiError as error:
            results = dict.fromkeys(copy.targets, error)
        finally:
            self.running = None
            await asyncio.gather(*(self._remove(*each) for each in names.items()))
        results |= registry.failures
        for target in (each for each, error in results.items() if error is None):
            log.info("%s was copied from %s to %s", copy.model, copy.source.name, target.name)
        return results

    async def clean_up(self) -> None:
        """Removes the temporary names that a killed Corral or backend has left."""
        for backend in [*self._scheduler.pool.backends.values()]:
            for name in leftovers(backend):
                await self._remove(backend, name)

    async def _transfer(
        self, copy: Copy, registry: Registry, names: dict[Backend, str], report: Report
    ) -> dict[Backend, ApiError | None]:
        async def push(source: Backend) -> None:
            name = names[source]
            with _explaining_windows():
                await self._change(source, "/api/copy", source=copy.info.name, destination=name)
            await self._monitor.await_installed(source)
            if (held := source.listed.get(parse_name(name).key)) is None:
                raise ApiError(502, "it did not list the model that it was to send")
            if held.digest != copy.info.digest:
                raise Superseded(f"{copy.model} changed there meanwhile")
            change = own_change("/api/push", model=name, insecure=True)
            pushing = self._drivers.ollama(source).change_models(change)
            async with _reaching(registry), aclosing(pushing) as lines:
                async for line in lines:
                    self._scheduler.health.responded(source, monotonic())
                    if not registry.targets:
                        return
                    if isinstance(digest := line.get("digest"), str):
                        self.bytes_done[digest] = line.get("completed", 0)
                        await report([line | {"status": f"copying {digest[7:19]}"}])

        async def install(target: Backend) -> None:
            name = names[target]
            async with _reaching(registry):
                with _explaining_windows():
                    await self._change(target, "/api/pull", model=name, insecure=True)
            planned = (copy.seen[target], copy.seen[copy.source])
            async with (
                self._intentions.writing(copy.model),  # first, or it would undo another's mark
                changing_build(self._scheduler, target, copy.model),
                self._intentions.committing(copy.model, *planned),
            ):
                await self._change(target, "/api/copy", source=name, destination=copy.info.name)
                await self._monitor.await_installed(target)
                await self._intentions.record([target], copy.model, None)

        await on_each(self._scheduler, [copy.source], push)
        if registry.targets and not registry.keeps_digest:
            await report([{"status": "the copy has the same layers, but gets another digest"}])
        results: dict[Backend, ApiError | None] = {}
        for target in registry.targets:  # in turn, so that it is known which of them made contact
            results |= await results_on_each(self._scheduler, [target], install)
        return results

    async def _change(self, backend: Backend, path: str, **fields: object) -> None:
        changing = self._drivers.ollama(backend).change_models(own_change(path, **fields))
        async with aclosing(changing) as lines:
            async for _ in lines:
                pass

    async def _remove(self, backend: Backend, name: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLEAN_UP_WITHIN):
                with suppress(UpstreamError, InvalidReply, ReportedError):
                    await self._change(backend, "/api/delete", model=name)
                await self._monitor.await_installed(backend)


def leftovers(backend: Backend) -> list[str]:
    listed = backend.listed.items() if backend.health.is_reachable else ()
    return [info.name for key, info in listed if is_temporary(key)]


@contextmanager
def _explaining_windows() -> Iterator[None]:
    """A model's name becomes folders, and the temporary one has Corral's `host:port` in it."""
    try:
        yield
    except (ErrorReply, ReportedError) as error:
        message = error.message if isinstance(error, ErrorReply) else str(error)
        if not _WINDOWS_FOLDER.search(message):
            raise
        problem = "it runs on Windows, which cannot store a model's name that has a port in it"
        advice = "set `sync.listen: 0.0.0.0:80`, since port 80 is left out of the name"
        raise ApiError(502, f"{problem}; {advice}", detail=message) from None


@asynccontextmanager
async def _reaching(registry: Registry) -> AsyncIterator[None]:
    """Explains a failure of a backend that never got through to the registry."""
    try:
        async with asyncio.timeout(_CONTACT_WITHIN) as deadline:
            registry.on_contact = lambda: None if deadline.expired() else deadline.reschedule(None)
            try:
                yield
            finally:
                registry.on_contact = None
    except (TimeoutError, ReportedError) as error:
        if deadline.when() is None:
            raise
        raise ApiError(502, f"it cannot reach Corral; {ADVICE}", detail=str(error)) from None
