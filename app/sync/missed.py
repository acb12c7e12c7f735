"""Remembers the changes that backends were away for, across restarts."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

import msgspec

from app.scheduling.missed import Missed, MissedChanges
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.state.store import StateError, StateStore

_KIND = "missed-changes"


class MissedLog:
    def __init__(self, store: StateStore, scheduler: Scheduler):
        self._store = store
        self._scheduler = scheduler
        self._unsaved: dict[tuple[str, str], Missed | None] = {}
        """They take effect at once, and are saved when the store allows."""
        self._lock = asyncio.Lock()

    async def record(self, backends: Iterable[Backend], model: str, missed: Missed) -> None:
        changes = {}
        for key in ((backend.name, model) for backend in backends):
            # A version that an earlier missed change replaced goes with this one too.
            earlier = self._scheduler.pool.missed.get(key, Missed())
            outdated = {*earlier.outdated, *missed.outdated, *filter(None, [earlier.digest])}
            changes[key] = msgspec.structs.replace(missed, outdated=tuple(sorted(outdated)))
        await self._change(changes)

    async def clear(self, backends: Iterable[Backend], model: str) -> None:
        keys = ((backend.name, model) for backend in backends)
        await self._change({key: None for key in keys if key in self._scheduler.pool.missed})

    async def refresh(self) -> None:
        """Other replicas write to the store too. Status says so if it cannot be used."""
        async with self._lock:
            missed = self._scheduler.pool.missed
            with suppress(StateError):
                await self._save()
                missed = _parse(await self._store.documents(_KIND))
            self._publish(missed)

    async def _change(
        self, changes: dict[tuple[str, str], Missed] | dict[tuple[str, str], None]
    ) -> None:
        if changes:
            self._unsaved.update(changes)
            self._publish(self._scheduler.pool.missed)
            await self.refresh()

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
        if missed != self._scheduler.pool.missed:
            self._scheduler.changes_missed(missed, monotonic())


def _parse(documents: dict[str, str]) -> MissedChanges:
    missed = {}
    for name, document in documents.items():
        with suppress(ValueError):
            key = msgspec.json.decode(name, type=tuple[str, str])
            missed[key] = msgspec.json.decode(document, type=Missed)
    return missed
