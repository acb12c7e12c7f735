"""Keeps each runner's default context across restarts, since learning it takes a model load."""

import asyncio
from contextlib import suppress
from time import monotonic

import msgspec

from app.runtime.services import Service
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Runner
from app.storage.state import StateError, StateStore

_KIND, _FORMAT = "contexts", 1
_SAVE_EVERY = 5.0


class _Stored(msgspec.Struct):
    format: int
    digest: str
    length: int


class ContextMemory(Service):
    """A store that fails costs only speed, and others report it."""

    def __init__(self, store: StateStore, scheduler: Scheduler):
        self._store = store
        self._scheduler = scheduler
        self._stored: dict[str, _Stored] = {}

    async def start(self) -> None:
        with suppress(StateError):
            for name, document in (await self._store.documents(_KIND)).items():
                with suppress(ValueError):
                    if (stored := msgspec.json.decode(document, type=_Stored)).format == _FORMAT:
                        self._stored[name] = stored
        self._recall()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_EVERY)
            self._recall()
            await self._save()

    async def stop(self) -> None:
        await self._save()

    async def _save(self) -> None:
        backends = [*self._scheduler.pool.backends.values()]
        loaded = [each.runners.get(model) for each in backends for model in each.loaded]
        with suppress(StateError):
            for runner in (each for each in loaded if each and each.context.is_certain):
                latest = _Stored(_FORMAT, runner.info.digest, runner.context.default or 0)
                if self._stored.get(name := _name(runner)) != latest:
                    await self._store.put(_KIND, name, msgspec.json.encode(latest).decode())
                    self._stored[name] = latest

    def _recall(self) -> None:
        """Again and again, since a backend may come up late."""
        backends = {e.settings.machine: e for e in self._scheduler.pool.backends.values()}
        for name, stored in self._stored.items():
            machine, _, model = name.rpartition(" ")
            runner = backends[machine].runners.get(model) if machine in backends else None
            if runner and not runner.context.default and runner.info.digest == stored.digest:
                self._scheduler.estimates.context_remembered(runner, stored.length, monotonic())


def _name(runner: Runner) -> str:
    return f"{runner.backend.settings.machine} {runner.model}"
