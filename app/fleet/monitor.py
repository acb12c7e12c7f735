"""Runs a health checker for each backend, and gets fresh listings on request."""

import asyncio
from collections.abc import Iterable
from time import monotonic

from app.fleet.health_checker import HealthChecker, Poller
from app.runtime.tasks import cancel_all
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.upstream.client import Client
from app.upstream.drivers import Drivers

REFRESH_TIMEOUT = 0.25
"""How long a client waits for fresh listings before it gets the last known ones."""


class Monitor:
    def __init__(self, scheduler: Scheduler, settings: SettingsRef):
        self._scheduler = scheduler
        self._settings = settings
        self._client = Client()  # on connections apart from the relay's
        self._drivers = Drivers(self._client, settings)
        self._checkers: dict[Backend, tuple[HealthChecker, asyncio.Task[None]]] = {}
        self.first_probes: set[asyncio.Future[None]] = set()
        """Those that have not ended yet."""

    def sync_with_pool(self) -> None:
        """Starts checking new backends. A checker ends by itself once its backend has left."""
        self._checkers = {key: each for key, each in self._checkers.items() if not each[1].done()}
        for backend in self._scheduler.pool.backends.values():
            if backend not in self._checkers:
                checker = HealthChecker(backend, self._drivers, self._scheduler, self._settings)
                self.first_probes.add(first_probe := checker.probe.request())
                first_probe.add_done_callback(self.first_probes.discard)
                self._checkers[backend] = (checker, asyncio.create_task(checker.run()))

    async def close(self) -> None:
        await cancel_all(task for _, task in self._checkers.values())
        await self._client.close()

    def probe_now(self, backend: Backend) -> None:
        if backend in self._checkers:
            self._checkers[backend][0].probe.request()

    def list_loaded_now(self, backend: Backend) -> None:
        if backend in self._checkers:
            self._checkers[backend][0].ps.request()

    async def settle(self, at_most: float | None = None) -> None:
        if self.first_probes:
            await asyncio.wait(self.first_probes, timeout=at_most)

    async def refresh_installed(self, max_age: float = 0) -> None:
        await _refresh((checker.tags for checker in self._reachable()), max_age)

    async def refresh_loaded(self) -> None:
        await _refresh((checker.ps for checker in self._reachable()), max_age=0)

    async def await_loaded(self, backend: Backend) -> None:
        if backend in self._checkers:
            timeout = self._settings.current.health.timeout
            await asyncio.wait([self._checkers[backend][0].ps.request()], timeout=timeout)

    async def await_installed(self, backend: Backend) -> bool:
        """Lists its models anew, however long that takes. Returns whether it could."""
        if backend not in self._checkers:
            return False
        checker, task = self._checkers[backend]
        await asyncio.wait([checker.tags.request(), task], return_when=asyncio.FIRST_COMPLETED)
        return backend in self._scheduler.pool and not checker.tags_problems

    def _reachable(self) -> list[HealthChecker]:
        backends = self._scheduler.pool.backends.values()
        return [self._checkers[each][0] for each in backends if each.health.is_reachable]


async def _refresh(pollers: Iterable[Poller], max_age: float) -> None:
    now = monotonic()
    reads = [
        poller.request()
        for poller in pollers
        if now - poller.began >= max_age
        and not (poller.is_reading and now - poller.began > REFRESH_TIMEOUT)  # frozen, or just slow
    ]
    if reads:
        await asyncio.wait(reads, timeout=REFRESH_TIMEOUT)
