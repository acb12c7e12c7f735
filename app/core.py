"""Wires together the parts that carry a call to a backend, with no HTTP server in front."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from time import monotonic

from app.embeddings.split import SplitEmbeddings
from app.fleet.catalog import Catalog
from app.fleet.concurrency import probe_concurrency
from app.fleet.membership import Membership
from app.fleet.monitor import REFRESH_TIMEOUT, Monitor
from app.fleet.problems import ProblemLog, find_problems
from app.relay.alias_defaults import AliasDefaults
from app.relay.buffers import Buffers
from app.relay.call import Handler
from app.relay.relay import Relay
from app.relay.waiting import Confirm, LeaseQueue
from app.relay.watchdog import Watchdog
from app.scheduling.scheduler import Scheduler
from app.settings import Settings, SettingsRef
from app.tasks import cancel_all
from app.telemetry.logs import log
from app.telemetry.metrics import Metrics
from app.telemetry.reporter import Reporter
from app.upstream.client import Client
from app.upstream.drivers import Drivers

_TICK = 0.1


class Core:
    def __init__(
        self, settings: Settings, scheduler: Scheduler | None = None, confirm: Confirm | None = None
    ):
        self.settings = SettingsRef(settings)
        self.scheduler = scheduler or Scheduler()
        self.pool = self.scheduler.pool
        self.monitor = Monitor(self.scheduler, self.settings)
        self.membership = Membership(self.scheduler, self.monitor, self.settings)
        self.catalog = Catalog(self.pool, self.monitor, self.settings)
        self.client = Client()
        self.drivers = Drivers(self.client, self.settings)
        self.buffers = Buffers(self.settings)
        self.metrics = Metrics()
        self.reporter = Reporter(self.metrics)
        self._watchdog = Watchdog(self.scheduler, self.settings)
        self.queue = LeaseQueue(self.scheduler, self.settings, confirm)
        relay = Relay(
            catalog=self.catalog,
            queue=self.queue,
            scheduler=self.scheduler,
            watchdog=self._watchdog,
            monitor=self.monitor,
            drivers=self.drivers,
            buffers=self.buffers,
            metrics=self.metrics,
            settings=self.settings,
        )
        splitting = SplitEmbeddings(relay, self.catalog, self.scheduler, self.buffers, self.metrics)
        self.entry: Handler = AliasDefaults(splitting, self.catalog)
        """Takes any call for a model: a client's, a pipeline's or a batch's."""
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs in the background until it ends or the core stops."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def keep_running(self, loop: Callable[[], Awaitable[None]]) -> None:
        """Runs a loop in the background. If it dies, that is logged and it starts again."""

        async def supervise() -> None:
            while True:
                try:
                    await loop()
                except Exception:
                    log.exception("a background loop hit a bug in Corral, and starts again")
                await asyncio.sleep(_TICK)

        self.spawn(supervise())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            self.keep_running(self._tick)
            self.keep_running(self.membership.keep_discovering)
            self.keep_running(self._keep_logging_problems)
            await self.apply_settings()
            yield
        finally:
            await cancel_all(self._tasks)
            await self.monitor.close()
            await self.client.close()
            self.reporter.flush()

    async def apply_settings(self, wait_for_dns: float = REFRESH_TIMEOUT) -> None:
        """Waits a moment for new backends, so that the first request finds them. No longer."""
        await asyncio.wait([self.spawn(self.membership.discover())], timeout=wait_for_dns)
        self.membership.apply()
        await self.monitor.settle(REFRESH_TIMEOUT)

    async def _keep_logging_problems(self) -> None:
        problems = ProblemLog()
        while True:
            await asyncio.sleep(self.settings.current.health.interval)
            problems.update(find_problems(self.scheduler, bool, monotonic()))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self._watchdog.inspect(monotonic())
            self.scheduler.tick(monotonic())
            for name in self.membership.take_departed():
                self.reporter.flush()
                self.metrics.forget(name)
            for runner in self.scheduler.take_due_probes():
                driver = self.drivers.of(runner.backend)
                self.spawn(probe_concurrency(runner, self.scheduler, driver))
