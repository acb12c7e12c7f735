"""Gathers results and the backends' states, and saves them off the requests' path."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from typing import Any

from app.features.history.records import record_of
from app.features.history.store import HistoryStore
from app.runtime.services import Service
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.storage.retention import RetentionClock
from app.storage.state import StateError
from app.telemetry.problems import Problems
from app.telemetry.reporter import is_failure
from app.telemetry.results import RequestResult

_LOOK_EVERY = 1.0
"""A lane counts each look as a second."""
_LANES_EVERY, _PRUNE_EVERY = 30.0, 60.0
_MOST_UNSAVED = 50_000


class HistoryRecorder(Service):
    def __init__(self, store: HistoryStore, pool: BackendPool, settings: SettingsRef):
        self._store = store
        self._pool = pool
        self._settings = settings
        self._results: list[RequestResult] = []
        self._lanes: defaultdict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        self._lanes_saved = time.monotonic()
        self._pruned = self._lanes_saved - _PRUNE_EVERY
        self._lock = asyncio.Lock()
        self._retention = RetentionClock(store.newest_before)
        self._problems = Problems(logging.ERROR, "past requests are not being kept: %s")

    @property
    def is_on(self) -> bool:
        return self._settings.current.state.history_max_age > 0

    def note(self, result: RequestResult) -> None:
        """Not strangers' requests, with which anyone could push the others out."""
        is_wanted = result.is_inference or (result.asked_model and is_failure(result))
        if is_wanted and result.status != 401 and self.is_on and len(self._results) < _MOST_UNSAVED:
            self._results.append(result)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch())
            while True:
                await asyncio.sleep(_LOOK_EVERY)
                await asyncio.shield(self.save(time.monotonic() > self._lanes_saved + _LANES_EVERY))

    async def stop(self) -> None:
        await self.save()
        await self._store.close()

    def add_to_status(self, status: dict[str, Any]) -> None:
        status["keeps_history"] = self.is_on
        status["warnings"] += [
            f"past requests are not being kept: {e}" for e in self._problems.values()
        ]

    async def save(self, with_lanes: bool = True) -> None:
        """What cannot be saved is dropped, and status says so."""
        async with self._lock:
            results, self._results, now = self._results, [], time.monotonic()
            lanes: dict[tuple[int, str], Counter[str]] = {}
            if with_lanes:
                lanes, self._lanes, self._lanes_saved = self._lanes, defaultdict(Counter), now
            offset = time.time() - now
            try:
                if now > self._pruned + _PRUNE_EVERY:
                    self._pruned, max_age = now, self._settings.current.state.history_max_age
                    await self._store.prune(await self._retention.now(max_age) - max_age)
                if results or lanes:
                    await self._store.add((record_of(each, offset) for each in results), lanes)
                    self._problems.ended()
            except StateError as error:
                self._problems.met(str(error))

    async def _watch(self) -> None:
        while True:
            looked = time.monotonic()
            await asyncio.sleep(_LOOK_EVERY)
            minute = int(time.time() // 60)
            for name, backend in self._pool.backends.items() if self.is_on else ():
                lane = self._lanes[minute, name]
                lane["seen"] += 1
                lane[_state(backend, looked)] += 1


def _state(backend: Backend, since: float) -> str:
    if backend.is_withdrawn and not backend.leases:
        return "paused"
    if not backend.health.is_reachable or time.monotonic() < backend.health.ejected_until:
        return "asleep" if backend.is_asleep else "down"
    if _is_loading(backend):
        return "loading"
    return "busy" if backend.leases or backend.used_at > since else "idle"


def _is_loading(backend: Backend) -> bool:
    """An answer that is not streamed is silent to its end, but its model shows in the listing."""
    cold = (each.runner for each in backend.leases if each.is_cold and not each.first_byte_at)
    return any(each and each.model not in backend.loaded for each in cold)
