"""What the operator last asked for each model, on the backends that do not have it yet.

Whatever writes or deletes a model does so inside `writing`, and work that was planned earlier first
calls `confirm`. So an older intention never overrides a newer one.
"""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from time import monotonic
from weakref import WeakValueDictionary

import msgspec

from app.features.sync.plan import Seen, seen_on
from app.fleet.monitor import Monitor
from app.protocol.errors import ApiError
from app.protocol.missed import Missed, MissedChanges
from app.runtime.cancel_scope import CancelScope
from app.runtime.services import Service
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.storage.state import StateError, StateStore

_KIND = "missed-changes"

Hold = Callable[[str], AbstractAsyncContextManager[object]]
"""Keeps other replicas from the thing named. Raises ApiError while their store is down."""


class Superseded(ApiError):
    """What was planned is no longer what is wanted, or no longer safe."""

    def __init__(self, problem: str):
        super().__init__(409, problem)


class Intentions(Service):
    def __init__(self, store: StateStore, scheduler: Scheduler, monitor: Monitor, hold: Hold):
        self._store = store
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._monitor = monitor
        self._hold = hold
        self._unsaved: dict[tuple[str, str], Missed | None] = {}
        """They take effect at once, and are saved when the store allows."""
        self._saving = asyncio.Lock()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._background: dict[str, CancelScope] = {}
        self._committing: set[str] = set()
        self.being_changed: Counter[str] = Counter()
        """By an operator. Background work leaves those models alone."""

    async def start(self) -> None:
        await self.refresh()  # before any stale model can be used

    @contextmanager
    def changing(self, model: str) -> Iterator[None]:
        """For an operator's change, which stops any background work on that model."""
        if (scope := self._background.get(model)) and model not in self._committing:
            scope.interrupt(Superseded(f"{model} is being changed"))
        self.being_changed[model] += 1
        try:
            yield
        finally:
            self.being_changed -= Counter([model])

    @contextmanager
    def in_background(self, model: str) -> Iterator[None]:
        """Raises Superseded if an operator changes the model meanwhile."""
        try:
            with self._background.setdefault(model, CancelScope()):
                yield
        finally:
            del self._background[model]

    @asynccontextmanager
    async def writing(self, model: str) -> AsyncIterator[None]:
        """One writer at a time for each model, who has read what the one before it recorded."""
        async with self._locks.setdefault(model, asyncio.Lock()), AsyncExitStack() as stack:
            with suppress(ApiError):  # each replica then acts alone, as status says
                await stack.enter_async_context(self._hold(f"model:{model}"))
            await self.refresh()
            yield

    @asynccontextmanager
    async def committing(
        self, model: str, target: Seen, source: Seen | None = None
    ) -> AsyncIterator[None]:
        """For a quick write that was planned earlier. If it were abandoned, it might land later."""
        async with self.writing(model):
            await self.confirm(model, target, source)
            self._committing.add(model)
            try:
                yield
            finally:
                self._committing.remove(model)

    async def confirm(self, model: str, target: Seen, source: Seen | None = None) -> None:
        """Raises ApiError unless both are as they were at the planning. A source may have died."""
        if not await self._monitor.await_installed(target.backend):
            raise ApiError(502, "it did not list its models, or has left the fleet")
        if source:
            await self._monitor.await_installed(source.backend)
        for planned in filter(None, (target, source)):
            if seen_on(planned.backend, model, self._pool) != planned:
                raise Superseded(f"{model} changed on {planned.backend.name} meanwhile")

    def known_versions(self, model: str, backends: Iterable[Backend]) -> set[str]:
        """Those that a change made now on these backends replaces."""
        versions = set[str | None]()
        for _, digest, missed in (seen_on(each, model, self._pool) for each in backends):
            versions |= {digest, missed.digest, *missed.outdated} if missed else {digest}
        return set(filter(None, versions))

    async def record(self, backends: Iterable[Backend], model: str, missed: Missed | None) -> None:
        """What they have yet to do, in place of anything earlier. None if they are in step."""
        for backend in backends:
            by_name, by_machine = (backend.name, model), (backend.settings.machine, model)
            if by_name in self._pool.missed:
                self._unsaved[by_name] = None
            if missed or by_machine in self._pool.missed:
                self._unsaved[by_machine] = missed
        if self._unsaved:
            self._publish(self._pool.missed)
            await self.refresh()

    async def refresh(self) -> None:
        """Other replicas write to the store too. Status says so if it cannot be used."""
        async with self._saving:
            with suppress(StateError):
                await self._save()
                self._publish(_parse(await self._store.documents(_KIND)))

    async def _save(self) -> None:
        for key, missed in [*self._unsaved.items()]:
            if missed:
                await self._store.put(_KIND, json.dumps(key), msgspec.json.encode(missed).decode())
            else:
                await self._store.delete(_KIND, json.dumps(key))
            if self._unsaved[key] is missed:
                del self._unsaved[key]

    def _publish(self, stored: MissedChanges) -> None:
        missed = {key: each for key, each in {**stored, **self._unsaved}.items() if each}
        if missed != self._pool.missed:
            self._scheduler.changes_missed(missed, monotonic())


def _parse(documents: dict[str, str]) -> MissedChanges:
    missed = {}
    for name, document in documents.items():
        with suppress(ValueError):
            key = msgspec.json.decode(name, type=tuple[str, str])
            missed[key] = msgspec.json.decode(document, type=Missed)
    return missed
