"""Keeps a watch on every backend, and gets fresh listings for those who cannot use stale ones."""

import asyncio
from collections.abc import Iterable
from time import monotonic

from app.fleet.watch import Poller, Watch
from app.scheduling.backend import Backend
from app.scheduling.scheduler import Scheduler
from app.settings import Live
from app.upstream.client import Client

PATIENCE = 0.25
"""How long a client waits for fresh listings before it gets the last known ones."""


class Monitor:
    def __init__(self, scheduler: Scheduler, live: Live):
        self._scheduler = scheduler
        self._live = live
        self._client = Client()  # on connections apart from the relay's
        self._watches: dict[Backend, tuple[Watch, asyncio.Task[None]]] = {}
        self.first_probes: set[asyncio.Future[None]] = set()
        """Those that have not ended yet."""

    def sync_with_pool(self) -> None:
        """Start watching new backends. A watch ends by itself once its backend has left."""
        self._watches = {key: each for key, each in self._watches.items() if not each[1].done()}
        for backend in self._scheduler.pool.backends.values():
            if backend not in self._watches:
                watch = Watch(backend, self._scheduler, self._client, self._live)
                self.first_probes.add(first_probe := watch.probe.request())
                first_probe.add_done_callback(self.first_probes.discard)
                self._watches[backend] = (watch, asyncio.create_task(watch.run()))

    async def close(self) -> None:
        tasks = [task for _, task in self._watches.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    def probe_now(self, backend: Backend) -> None:
        if backend in self._watches:
            self._watches[backend][0].probe.request()

    async def settle(self, at_most: float | None = None) -> None:
        if self.first_probes:
            await asyncio.wait(self.first_probes, timeout=at_most)

    async def refresh_installed(self, max_age: float = 0) -> None:
        await _refresh((watch.tags for watch in self._reachable()), max_age)

    async def refresh_loaded(self) -> None:
        await _refresh((watch.ps for watch in self._reachable()), max_age=0)

    async def await_installed(self, backend: Backend) -> None:
        """After a change to its models, however long the listing takes."""
        if backend in self._watches:
            watch, task = self._watches[backend]
            await asyncio.wait([watch.tags.request(), task], return_when=asyncio.FIRST_COMPLETED)

    def _reachable(self) -> list[Watch]:
        backends = self._scheduler.pool.backends.values()
        return [self._watches[each][0] for each in backends if each.health.is_reachable]


async def _refresh(pollers: Iterable[Poller], max_age: float) -> None:
    now = monotonic()
    reads = [
        poller.request()
        for poller in pollers
        if now - poller.began >= max_age
        and not (poller.is_reading and now - poller.began > PATIENCE)  # frozen, or just slow
    ]
    if reads:
        await asyncio.wait(reads, timeout=PATIENCE)
