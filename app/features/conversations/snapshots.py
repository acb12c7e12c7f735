"""Keeps stored conversations' caches on the llama.cpp servers that can save them to disk."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from app.features.conversations.slot_pool import SlotPool
from app.features.conversations.snapshot_files import Identity, SnapshotFiles, load_files
from app.features.conversations.store import Head, Store, StoreError
from app.fleet.problems import Problem
from app.protocol.replies import Usage
from app.protocol.requests import Request
from app.relay.call import ChooseSlot
from app.runtime.services import Service
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Lease
from app.settings import SettingsRef
from app.storage.state import StateError, StateStore
from app.upstream.drivers import Drivers
from app.upstream.llama_cpp import LlamaCppDriver

_LOOK_EVERY = 0.5
_RETRY_AFTER = 5.0
_SAVE_ALL_WITHIN = 30.0


class Snapshots(Service):
    def __init__(
        self,
        store: Store,
        state: StateStore,
        scheduler: Scheduler,
        drivers: Drivers,
        settings: SettingsRef,
        is_shared: bool,
    ):
        self._store = store
        self._state = state
        self._scheduler = scheduler
        self._drivers = drivers
        self._settings = settings
        self._is_shared = is_shared
        """Replicas cannot know what the others have put in a slot, so they save nothing."""
        self._files: dict[str, SnapshotFiles] = {}
        self._pools: dict[str, SlotPool] = {}
        self._may_have_deleted = True

    async def start(self) -> None:
        with suppress(StateError):  # which status reports
            self._files = await load_files(self._state)
        self._tell_scheduler()

    def chooser(self, head: Head | None = None) -> ChooseSlot | None:
        """For a turn of this conversation, or else for any other request."""
        if self._pools or (head and self._scheduler.pool.has_other_kinds):
            return partial(self._choose, Identity.of(head) if head else None)
        return None

    def is_in_a_slot(self, head: Head) -> bool | None:
        """None unless its last turn ran on a server whose slots are known."""
        pool = self._pools.get(head.backend)
        return Identity.of(head) in pool.in_slots() if pool and not pool.obstacle else None

    def saved_on(self, head: Head) -> str | None:
        saved = [
            (snapshot.used, backend)
            for backend, files in self._files.items()
            for snapshot in files.by_number.values()
            if snapshot.conversation == Identity.of(head) and snapshot.weights
        ]
        return max(saved)[1] if saved else None

    def problems(self) -> Iterator[Problem]:
        for name, pool in self._pools.items():
            if pool.obstacle and name in self._scheduler.pool.backends:
                text = f"conversations' caches are not saved on {name}, since {pool.obstacle}"
                yield Problem("snapshots", name, text)

    def some_were_deleted(self) -> None:
        self._may_have_deleted = True

    async def stop(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_ALL_WITHIN):
                await asyncio.gather(*(pool.save_all() for pool in self._reachable_pools()))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            self._tell_scheduler()
            if self._may_have_deleted and self._files:
                self._may_have_deleted = False
                if not await self._blank_deleted():
                    await asyncio.sleep(_RETRY_AFTER * (not self._may_have_deleted))
                    self._may_have_deleted = True

    @asynccontextmanager
    async def _choose(
        self,
        conversation: Identity | None,
        lease: Lease,
        request: Request,
        usage: Callable[[], Usage | None],
    ) -> AsyncIterator[int | None]:
        backend = lease.backend
        is_wanted = conversation and self._settings.current.conversations.snapshots
        pool = self._pool_of(backend) if is_wanted or backend.name in self._pools else None
        if not (pool and lease.runner and request.prompt.size and await pool.is_of_use()):
            yield None
        elif not LlamaCppDriver.can_choose_slot(request):
            await pool.save_all()
            yield None
        else:
            mark = request.prompt.prefix_hashes[-1]
            async with pool.holding(conversation, mark, usage) as slot:
                yield slot

    def _pool_of(self, backend: Backend) -> SlotPool | None:
        name, server = backend.name, backend.server
        if self._is_shared or not server.saves_slots:
            self._pools.pop(name, None)
            return None
        pool = self._pools.get(name)
        if pool is None or pool.backend is not backend or pool.size != server.slots:
            files = self._files.setdefault(name, SnapshotFiles(name, self._state))
            driver = self._drivers.llama_cpp(backend)
            pool = self._pools[name] = SlotPool(backend, driver, files, self._settings)
        return pool

    def _backends_with_files(self) -> Iterator[Backend]:
        return filter(None, map(self._scheduler.pool.backends.get, [*self._files]))

    def _reachable_pools(self) -> Iterator[SlotPool]:
        reachable = (each for each in self._backends_with_files() if each.health.is_reachable)
        return filter(None, map(self._pool_of, reachable))

    def _tell_scheduler(self) -> None:
        for backend in self._backends_with_files():
            pool = self._pools.get(backend.name)
            saved = () if pool and pool.obstacle else self._files[backend.name].by_number.values()
            for runner in backend.runners.values():
                marks = [each.mark for each in saved if each.weights == runner.info.digest]
                self._scheduler.estimates.caches_saved(runner, marks)

    async def _blank_deleted(self) -> bool:
        """Returns whether all is done. A turn that is running, or a server that is down, waits."""
        is_done = all(each.health.is_reachable for each in self._backends_with_files())
        try:
            for pool in self._reachable_pools():
                if deleted := await self._deleted_from(pool):
                    await pool.blank(deleted)
                    is_done &= not await self._deleted_from(pool)
        except StoreError:
            return False
        return is_done

    async def _deleted_from(self, pool: SlotPool) -> list[Identity]:
        deleted = []
        for each in pool.in_slots() | {each.conversation for each in pool.files.by_number.values()}:
            stored = await self._store.load(each.key)
            if stored is None or Identity.of(stored[0]) != each:
                deleted.append(each)
        return deleted
