"""Applies a pull, create, copy or delete to several backends as one."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from time import monotonic

from app.errors import ApiError
from app.fleet.fanout import results_on_each
from app.fleet.monitor import Monitor
from app.fleet.progress import Line, MergedProgress
from app.ollama.changes import Change
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.upstream.drivers import Drivers
from app.upstream.errors import UpstreamError

Report = Callable[[list[Line]], Awaitable[None]]


class Changes:
    def __init__(self, drivers: Drivers, scheduler: Scheduler, monitor: Monitor):
        self._drivers = drivers
        self._scheduler = scheduler
        self._monitor = monitor

    async def apply(
        self,
        change: Change,
        targets: list[Backend],
        report: Report,
        on_done: Callable[[Backend], Awaitable[None]] | None = None,
    ) -> dict[Backend, ApiError | None]:
        """Returns once the model can be used, with each target's failure."""
        progress = MergedProgress([backend.name for backend in targets])

        async def apply_to(backend: Backend) -> None:
            succeeded = False
            try:
                async with aclosing(self._drivers.ollama(backend).change_models(change)) as lines:
                    async for line in lines:
                        self._scheduler.backend_responded(backend, monotonic())
                        await report(progress.take(backend.name, line))
                if not await self._monitor.await_installed(backend):
                    raise UpstreamError("did not list its models afterwards")
                if on_done:
                    await on_done(backend)
                succeeded = True
            finally:
                last_lines = progress.end(backend.name, succeeded)
            await report(last_lines)

        return await results_on_each(self._scheduler, targets, apply_to)
