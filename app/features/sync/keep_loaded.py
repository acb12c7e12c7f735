"""Keeps each backend's `keep_loaded` models in its memory."""

import asyncio
import time
from collections.abc import Awaitable, Iterator
from math import inf
from time import monotonic

from app.fleet.fanout import LostContact, results_on_each
from app.fleet.monitor import Monitor
from app.runtime.services import Service
from app.scheduling.pool import BackendPool
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Runner
from app.telemetry.logs import log
from app.upstream.drivers import Drivers

_LOOK_EVERY = 0.5
_QUIET_FOR = 60.0
"""A model that has answered this recently is running work, and is not unloaded for a kept one."""
_SETTLES_IN = 2.0


def due_to_load(pool: BackendPool, now: float, date: float) -> Iterator[Runner]:
    for backend in pool.backends.values():
        is_idle = backend.health.is_reachable and not (
            backend.is_withdrawn or backend.is_falling_asleep or backend.in_flight
        )
        if backend.settings.keep_loaded and backend.server.is_ollama and is_idle:
            runners = (backend.runners.get(model) for model in backend.settings.kept_keys)
            yield from (each for each in runners if each and _is_due(each, now, date))


def _is_due(runner: Runner, now: float, date: float) -> bool:
    backend, memory = runner.backend, runner.backend.memory
    if loaded := backend.loaded.get(runner.model):  # but loading with other options would reload it
        return not loaded.never_expires(date) and not memory.options_of(runner.model).num_ctx
    others = [
        each
        for model, each in backend.runners.items()
        if memory.last_used(model) is not None and each is not runner
    ]
    size = runner.info.size + sum(each.info.size for each in others)
    if size <= memory.max_resident_bytes:
        return True
    kept = backend.settings.kept_keys
    last_uses = (memory.last_used(each.model) or 0 for each in others if each.model not in kept)
    if any(now - used < _QUIET_FOR for used in last_uses):
        return False
    # Two kept models that do not fit together must not take turns for ever.
    kept_size = runner.info.size + sum(each.info.size for each in others if each.model in kept)
    return not memory.min_overflow_bytes or kept_size < memory.min_overflow_bytes


class Stops:
    """The kept models that an admin has unloaded. Each stays so until its Ollama restarts."""

    def __init__(self) -> None:
        self._up_since: dict[Runner, float] = {}

    def add(self, runners: list[Runner]) -> None:
        self._up_since |= {each: each.backend.health.up_since for each in runners}

    def __contains__(self, runner: Runner) -> bool:
        return self._up_since.get(runner) == runner.backend.health.up_since


class KeepLoaded(Service):
    is_exclusive = True

    def __init__(self, scheduler: Scheduler, monitor: Monitor, drivers: Drivers, stops: Stops):
        self._scheduler = scheduler
        self._monitor = monitor
        self._drivers = drivers
        self._stops = stops
        self._not_before: dict[Runner, tuple[float, float]] = {}
        """When to try again, unless the backend has come up again since the second time."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loads:
            while True:
                await asyncio.sleep(_LOOK_EVERY)
                due = filter(
                    self._may_try, due_to_load(self._scheduler.pool, monotonic(), time.time())
                )
                for runner in {each.backend: each for each in reversed([*due])}.values():
                    loads.create_task(self._load(runner))

    def _may_try(self, runner: Runner) -> bool:
        not_before, up_since = self._not_before.get(runner, (0, 0))
        is_time = monotonic() > not_before or runner.backend.health.up_since != up_since
        return is_time and runner not in self._stops

    async def _load(self, runner: Runner) -> None:
        backend = runner.backend

        def load(backend: Backend) -> Awaitable[None]:
            return self._drivers.ollama(backend).keep_loaded(runner.info.name)

        self._not_before[runner] = (inf, backend.health.up_since)
        error = (await results_on_each(self._scheduler, [backend], load))[backend]
        if error:
            message = "%s could not load %s, which it should keep loaded: %s"
            log.warning(message, backend.name, runner.model, error)
        else:
            self._scheduler.estimates.preloaded(runner, monotonic())
        was_refused = error and not isinstance(error, LostContact)
        pause = _QUIET_FOR if was_refused else _SETTLES_IN
        self._not_before[runner] = (monotonic() + pause, backend.health.up_since)
        self._monitor.list_loaded_now(backend)
