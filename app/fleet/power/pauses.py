"""Decides which backends are paused or drained, and unloads the paused ones."""

import asyncio
import time
from contextlib import suppress
from datetime import datetime
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from app.fleet.fanout import results_on_each
from app.fleet.monitor import Monitor
from app.runtime.services import Service
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.storage.documents import Document, Documents
from app.storage.state import StateStore
from app.telemetry.logs import log
from app.telemetry.problems import Problems
from app.upstream.drivers import Drivers

_LOOK_EVERY, _LOOKS_A_READ = 0.5, 4
_UNLOAD_AGAIN_AFTER = 5.0


class _Choice(Document, frozen=True):
    """Someone's, which outranks the backend's hours while it lasts."""

    paused: bool
    until: float | None = None


class Pause(NamedTuple):
    is_paused: bool
    until: str | None
    """When that will change by itself, in local time."""


class Pauses(Service):
    """It works each state out from the clock every time, so a missed moment corrects itself."""

    def __init__(
        self,
        scheduler: Scheduler,
        monitor: Monitor,
        drivers: Drivers,
        settings: SettingsRef,
        store: StateStore | None,
    ):
        self._scheduler = scheduler
        self._monitor = monitor
        self._drivers = drivers
        self._choices = Documents(store, "pauses", _Choice)
        self._is_shared = settings.current.cluster.url is not None
        # Replicas share drains with their leases, and their store keeps them.
        self._drains = Documents(None if self._is_shared else store, "drains", Document)
        self._unloaded_at: WeakKeyDictionary[Backend, float] = WeakKeyDictionary()
        self._paused_at: dict[Backend, float] = {}
        """Zero if it was paused already when Corral started."""
        self._problems = Problems()

    async def pause(self, backend: Backend, seconds: float | None) -> str:
        """This and the next two return why the change is not stored yet, if it is not."""
        self._choices.overwrite(backend.name, _Choice(True, seconds and time.time() + seconds))
        self.apply()
        self._paused_at[backend] = monotonic()
        return await self._choices.save()

    async def resume(self, backend: Backend) -> str:
        hours, now = backend.settings.hours, time.time()
        until = hours.next_boundary(now) if hours and not hours.include(now) else None
        self._choices.overwrite(backend.name, _Choice(False, until) if until else None)
        self.apply()
        return await self._choices.save()

    async def drain(self, backend: Backend, is_draining: bool) -> str:
        if not backend.settings.discover:  # another machine may get its address
            self._drains.overwrite(backend.name, Document() if is_draining else None)
        self._scheduler.set_draining(backend, is_draining, monotonic())
        return await self._drains.save()

    def of(self, backend: Backend) -> Pause:
        hours, now = backend.settings.hours, time.time()
        is_paused, choice = self._is_paused(backend, now), self._choice(backend, now)
        until = choice.until if choice else hours and hours.next_boundary(now)
        if hours and until and self._is_paused(backend, until) == is_paused:
            until = hours.next_boundary(until)
        return Pause(is_paused, _local(until) if until else None)

    def apply(self) -> None:
        now = time.time()
        for name, backend in self._scheduler.pool.backends.items():
            if (is_paused := self._is_paused(backend, now)) != backend.is_paused:
                log.info("backend %s is %s", name, "paused" if is_paused else "no longer paused")
                self._paused_at[backend] = monotonic() if backend.health.was_probed else 0
                self._scheduler.set_paused(backend, is_paused, monotonic())
            is_stored = not (self._is_shared or backend.settings.discover)
            if is_stored and backend.is_draining != (name in self._drains.by_name):
                self._scheduler.set_draining(backend, not backend.is_draining, monotonic())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as unloads:
            while True:
                for _ in range(1 if self._is_shared else _LOOKS_A_READ):
                    await asyncio.sleep(_LOOK_EVERY)
                    self.apply()
                    for backend in self._due_to_unload():
                        self._unloaded_at[backend] = float("inf")
                        unloads.create_task(self._unload(backend))
                await self.read()

    async def stop(self) -> None:
        await self._choices.save()
        await self._drains.save()
        with suppress(TimeoutError):  # the next process could not tell which models were Corral's
            async with asyncio.timeout(_UNLOAD_AGAIN_AFTER):
                await asyncio.gather(*map(self._unload, self._due_to_unload()))

    def add_to_status(self, status: dict[str, Any]) -> None:
        for entry in (each for each in status["backends"] if each["paused"]):
            entry["paused_until"] = self.of(self._scheduler.pool.backends[entry["name"]]).until
        status["warnings"] += self._problems.values()

    async def read(self) -> None:
        await self._choices.sync()
        await self._drains.sync()

    def _choice(self, backend: Backend, date: float) -> _Choice | None:
        choice = self._choices.by_name.get(backend.name)
        return choice if choice and (choice.until is None or date < choice.until) else None

    def _is_paused(self, backend: Backend, date: float) -> bool:
        choice, hours = self._choice(backend, date), backend.settings.hours
        return choice.paused if choice else hours is not None and not hours.include(date)

    def _due_to_unload(self) -> list[Backend]:
        """Once for each pause, since its owner may then load models of their own."""
        for backend in [*self._paused_at]:
            if not backend.is_paused or backend not in self._scheduler.pool:
                del self._paused_at[backend]
                self._problems.ended(backend)
        return [
            each
            for each, since in self._paused_at.items()
            if each.health.is_reachable and each.server.is_ollama and not each.in_flight
            if self._unloaded_at.get(each, -1) < max(since, each.used_at)
        ]

    async def _unload(self, backend: Backend) -> None:
        began = monotonic()
        await self._monitor.await_loaded(backend)
        # After a restart, only the models that would never expire are sure to be Corral's.
        is_all = self._paused_at.get(backend) or backend.used_at
        kept = {model for model, info in backend.loaded.items() if info.never_expires(time.time())}
        models = (
            [*backend.loaded] if is_all else sorted(kept.intersection(backend.settings.kept_keys))
        )

        async def unload(backend: Backend) -> None:
            for model in models:
                if (info := backend.loaded.get(model)) and backend.is_paused:
                    self._scheduler.estimates.unloading(backend, model)
                    await self._drivers.ollama(backend).unload(info)

        if error := (await results_on_each(self._scheduler, [backend], unload))[backend]:
            self._problems.met(f"{backend.name} is paused, but did not unload: {error}", backend)
            await asyncio.sleep(_UNLOAD_AGAIN_AFTER)
        else:
            self._problems.ended(backend)
        self._unloaded_at[backend] = -1 if error else began
        self._monitor.list_loaded_now(backend)


def _local(date: float) -> str:
    return datetime.fromtimestamp(date).astimezone().isoformat(timespec="seconds")
