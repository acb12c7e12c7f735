"""Applies a pull, create, copy or delete to several backends as one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from time import monotonic

from app.fleet.fanout import results_on_each
from app.fleet.monitor import Monitor
from app.fleet.progress import Line, MergedProgress
from app.protocol.changes import Change
from app.protocol.errors import ApiError
from app.scheduling.reclaim import has_paused_streams
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.upstream.drivers import Drivers
from app.upstream.errors import UpstreamError

Report = Callable[[list[Line]], Awaitable[None]]

_PAUSED_STREAMS_GET = 120.0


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
                async with changing_build(self._scheduler, backend, change.model):
                    await self._send(change, backend, progress, report)
                if on_done:
                    await on_done(backend)
                succeeded = True
            finally:
                last_lines = progress.end(backend.name, succeeded)
            await report(last_lines)

        return await results_on_each(self._scheduler, targets, apply_to)

    async def _send(
        self, change: Change, backend: Backend, progress: MergedProgress, report: Report
    ) -> None:
        async with aclosing(self._drivers.ollama(backend).change_models(change)) as lines:
            async for line in lines:
                self._scheduler.health.responded(backend, monotonic())
                await report(progress.take(backend.name, line))
        if not await self._monitor.await_installed(backend):
            raise UpstreamError("did not list its models afterwards")


@asynccontextmanager
async def changing_build(scheduler: Scheduler, backend: Backend, model: str) -> AsyncIterator[None]:
    """First lets the streams that Corral has pre-empted go on, since they need the old build."""
    pool, deadline = scheduler.pool, monotonic() + _PAUSED_STREAMS_GET
    scheduler.set_change(backend, model, "due", monotonic())
    try:
        while has_paused_streams(model, pool, scheduler.queues) and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        scheduler.set_change(backend, model, "under way", monotonic())
        yield
    finally:
        scheduler.set_change(backend, model, None, monotonic())
