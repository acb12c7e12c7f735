"""Keeps each runner's default context across restarts, since learning it takes a model load."""

import asyncio
from time import monotonic

from app.runtime.services import Service
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Runner
from app.storage.documents import Document, Documents
from app.storage.state import StateStore

_SAVE_EVERY = 5.0


class _Stored(Document, frozen=True):
    digest: str
    length: int


class ContextMemory(Service):
    def __init__(self, store: StateStore, scheduler: Scheduler):
        self._scheduler = scheduler
        self._stored = Documents(store, "contexts", _Stored)

    async def start(self) -> None:
        await self._stored.sync()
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
        for runner in (each for each in loaded if each and each.context.is_certain):
            self._stored.set(
                _name(runner), _Stored(runner.info.digest, runner.context.default or 0)
            )
        await self._stored.save()

    def _recall(self) -> None:
        """Again and again, since a backend may come up late."""
        backends = {e.settings.machine: e for e in self._scheduler.pool.backends.values()}
        for name, stored in self._stored.by_name.items():
            machine, _, model = name.rpartition(" ")
            runner = backends[machine].runners.get(model) if machine in backends else None
            if runner and not runner.context.default and runner.info.digest == stored.digest:
                self._scheduler.estimates.context_remembered(runner, stored.length, monotonic())


def _name(runner: Runner) -> str:
    return f"{runner.backend.settings.machine} {runner.model}"
