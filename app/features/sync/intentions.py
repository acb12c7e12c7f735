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
from app.storage.documents import Documents
from app.storage.state import StateStore

Hold = Callable[[str], AbstractAsyncContextManager[object]]
"""Keeps other replicas from the thing named. Raises ApiError while their store is down."""


class Superseded(ApiError):
    """What was planned is no longer what is wanted, or no longer safe."""

    def __init__(self, problem: str):
        super().__init__(409, problem)


class Intentions(Service):
    def __init__(self, store: StateStore, scheduler: Scheduler, monitor: Monitor, hold: Hold):
        self._stored = Documents(store, "missed-changes", Missed)
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._monitor = monitor
        self._hold = hold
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
        """Inside `writing`, for a quick write planned earlier. Abandoned, it might land later."""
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
            self._stored.set(json.dumps((backend.name, model)), None)  # as earlier releases had it
            self._stored.set(json.dumps((backend.settings.machine, model)), missed)
        if self._publish():
            await self.refresh()

    async def cancel_absent_deletes(self, model: str) -> None:
        """The model is wanted again, so a machine that has left the fleet may bring it back."""
        present = {n for e in self._pool.backends.values() for n in (e.name, e.settings.machine)}
        for (whose, which), missed in self._pool.missed.items():
            if which == model and whose not in present and missed.digest is None:
                self._stored.set(json.dumps((whose, model)), None)
        if self._publish():
            await self.refresh()

    async def refresh(self) -> None:
        """Other replicas write to the store too. Status says so if it cannot be used."""
        await self._stored.sync()
        self._publish()

    def _publish(self) -> bool:
        """Returns whether anything had changed."""
        missed: MissedChanges = {}
        for name, each in self._stored.by_name.items():
            with suppress(ValueError):
                missed[msgspec.json.decode(name, type=tuple[str, str])] = each
        if has_changed := missed != self._pool.missed:
            self._scheduler.changes_missed(missed, monotonic())
        return has_changed
