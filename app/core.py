"""Wires together the parts that carry a call to a backend, with no HTTP server in front."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from time import monotonic

from app.fleet.catalog import Catalog
from app.fleet.concurrency import probe_concurrency
from app.fleet.membership import Membership
from app.fleet.monitor import REFRESH_TIMEOUT, Monitor
from app.relay.buffers import Buffers
from app.relay.means import Means
from app.relay.relay import Relay
from app.scheduling.pool import BackendPool
from app.scheduling.scheduler import Scheduler
from app.settings import Settings, SettingsRef
from app.telemetry.logs import log
from app.telemetry.metrics import Metrics
from app.telemetry.reporter import Reporter
from app.upstream.client import Client

_TICK = 0.1


class Core:
    def __init__(self, settings: Settings):
        self.settings = SettingsRef(settings)
        self.pool = BackendPool()
        self.scheduler = Scheduler(self.pool)
        self.monitor = Monitor(self.scheduler, self.settings)
        self.membership = Membership(self.scheduler, self.monitor, self.settings)
        self.catalog = Catalog(self.pool, self.monitor, self.settings)
        self.client = Client()
        self.buffers = Buffers(self.settings)
        self.metrics = Metrics()
        self.reporter = Reporter(self.metrics)
        self.means = Means(
            self.settings,
            self.scheduler,
            self.monitor,
            self.catalog,
            self.client,
            self.buffers,
            self.metrics,
        )
        self.relay = Relay(self.means)
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs in the background until it ends or the core stops."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            self.spawn(self._tick())
            self.spawn(self.membership.keep_discovering())
            await self.apply_settings()
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.monitor.close()
            await self.client.close()
            self.reporter.flush()

    async def apply_settings(self, wait_for_dns: float = REFRESH_TIMEOUT) -> None:
        """Waits a moment for new backends, so that the first request finds them. No longer."""
        await asyncio.wait([self.spawn(self.membership.discover())], timeout=wait_for_dns)
        self.membership.apply()
        await self.monitor.settle(REFRESH_TIMEOUT)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            try:
                self.relay.watchdog.inspect(monotonic())
                self.scheduler.dispatch_all(monotonic())
                while self.scheduler.probes_due:
                    runner = self.scheduler.probes_due.pop()
                    self.spawn(
                        probe_concurrency(runner, self.scheduler, self.client, self.settings)
                    )
            except Exception:
                log.exception("the clock hit a bug in Corral")  # every timeout depends on this loop
