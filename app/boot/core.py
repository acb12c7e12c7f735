"""Wires together the parts that carry a call to a backend, with no HTTP server in front."""

import asyncio
from collections.abc import Coroutine
from time import monotonic

from app.features.aliases import AliasDefaults
from app.features.contexts.policy import EarlyRefusal, OverflowPolicy
from app.features.embeddings.split import SplitEmbeddings
from app.fleet.catalog import Catalog
from app.fleet.membership import Membership
from app.fleet.memory import ModelMemory
from app.fleet.monitor import REFRESH_TIMEOUT, Monitor
from app.fleet.pins import Pins
from app.fleet.power.pauses import Pauses
from app.fleet.power.sleeper import Sleeper
from app.fleet.power.waker import Waker
from app.fleet.problems import ProblemLog
from app.fleet.runner_tests import RunnerTests
from app.fleet.templates import Templates
from app.relay.buffers import Buffers
from app.relay.call import Link, chain
from app.relay.relay import Relay
from app.relay.waiting import Confirm, LeaseQueue
from app.relay.watchdog import Watchdog
from app.runtime.services import Service
from app.runtime.tasks import cancel_all
from app.scheduling.scheduler import Scheduler
from app.settings import Settings, SettingsRef
from app.storage.state import StateStore
from app.telemetry.metrics import Metrics
from app.telemetry.reporter import Reporter
from app.upstream.client import Client
from app.upstream.drivers import Drivers

_TICK = 0.1


class Core(Service):
    def __init__(
        self,
        settings: Settings,
        scheduler: Scheduler | None = None,
        confirm: Confirm | None = None,
        state: StateStore | None = None,
    ):
        self.settings = SettingsRef(settings)
        self.scheduler = scheduler or Scheduler()
        self.pool = self.scheduler.pool
        self.monitor = Monitor(self.scheduler, self.settings)
        self.client = Client()
        self.drivers = Drivers(self.client, self.settings)
        self.pauses = Pauses(self.scheduler, self.monitor, self.drivers, self.settings, state)
        self.membership = Membership(self.scheduler, self.monitor, self.pauses, self.settings)
        self.memory = ModelMemory(self.scheduler, self.drivers, state)
        self.waker = Waker(self.scheduler, self.monitor)
        sleeper = Sleeper(self.scheduler, self.monitor, state)
        self.waker.on_woken = sleeper.adopt
        self.pins = Pins(self.scheduler, state)
        self.templates = Templates(self.pool, self.drivers)
        self.catalog = Catalog(
            self.pool, self.monitor, self.pins, self.templates, self.waker, self.settings
        )
        self.problems = ProblemLog(self.scheduler, self.settings)
        self.problems.sources += (self.pins.problems, self.templates.problems)
        self.problems.sources += (self.waker.problems, sleeper.problems)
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
        self.entry = chain(self._links(), relay)
        """Takes any call for a model: a client's, a pipeline step's or a batch row's."""
        self.services = [
            *(self.pins, self.memory, self, self.membership, self.pauses),
            *(self.waker, sleeper, self.templates, self.problems),
        ]
        RunnerTests(self.scheduler, self.drivers).run_when_due(self.spawn)
        self._tasks: set[asyncio.Task[None]] = set()

    def _links(self) -> list[Link]:
        """What each call for a model passes through, in order."""
        return [
            OverflowPolicy(self.catalog, self.settings),
            AliasDefaults(self.catalog),
            EarlyRefusal(self.catalog, self.drivers, self.settings),
            SplitEmbeddings(self.catalog, self.scheduler, self.buffers, self.metrics),
        ]

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs in the background until it ends or the core stops."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def apply_settings(self, wait_for_dns: float = REFRESH_TIMEOUT) -> None:
        """Waits a moment for new backends, so that the first request finds them. No longer."""
        await asyncio.wait([self.spawn(self.membership.discover())], timeout=wait_for_dns)
        self.membership.apply()
        await self.monitor.settle(REFRESH_TIMEOUT)
        self.memory.recall()

    async def start(self) -> None:
        await self.pauses.read()  # before any backend can be used
        await self.apply_settings()

    async def run(self) -> None:
        while True:
            due = monotonic() + _TICK
            await asyncio.sleep(_TICK)
            self._watchdog.inspect(monotonic(), held_up_for=max(monotonic() - due - _TICK, 0))
            self.scheduler.tick(monotonic())
            for name in self.membership.take_departed():
                self.reporter.flush()
                self.metrics.forget(name)

    async def stop(self) -> None:
        await cancel_all(self._tasks)
        await self.monitor.close()
        await self.client.close()
        self.reporter.flush()
