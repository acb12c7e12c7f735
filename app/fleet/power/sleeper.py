"""Puts a backend that Corral woke back to sleep, once nobody has used it for long enough."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

from app.fleet.monitor import Monitor
from app.fleet.problems import Problem
from app.runtime.services import Service
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.storage.documents import Document, Documents
from app.storage.state import StateStore
from app.telemetry.logs import log
from app.upstream.hooks import run_hook

_LOOK_EVERY = 0.5
_PROBED_WITHIN, _DOWN_WITHIN = 3.0, 60.0
_TRUSTED_FOR = 60.0
"""After a longer absence, Corral cannot know that the owner has not switched it off and on."""


class _Woken(Document, frozen=True):
    seen: float
    """When it was last known to have been up ever since."""


@dataclass
class _Watch:
    up_since: float
    active_at: float
    expiries: dict[str, float]


class Sleeper(Service):
    is_exclusive = True

    def __init__(self, scheduler: Scheduler, monitor: Monitor, store: StateStore | None):
        self._scheduler = scheduler
        self._monitor = monitor
        self._stored = Documents(store, "woken", _Woken)
        self._watches: dict[Backend, _Watch] = {}
        self._failures: dict[Backend, tuple[float, str]] = {}
        """Each with the time since which it has been up."""

    def adopt(self, backend: Backend) -> None:
        if backend.settings.sleep:
            self._watches[backend] = _Watch(backend.health.up_since, monotonic(), {})

    def problems(self) -> Iterator[Problem]:
        for backend, (up_since, text) in self._failures.items():
            if self._has_stayed_up(backend, up_since):
                yield Problem("sleep", backend.name, f"{backend.name} did not go to sleep: {text}")

    async def start(self) -> None:
        backends = self._scheduler.pool.backends
        if any(each.settings.sleep for each in backends.values()):
            await self._stored.sync()
        if self._stored.by_name:
            await self._monitor.settle(_PROBED_WITHIN)
        for name, woken in self._stored.by_name.items():
            if name in backends and 0 <= time.time() - woken.seen < _TRUSTED_FOR:
                self.adopt(backends[name])

    async def run(self) -> None:
        async with asyncio.TaskGroup() as hooks:
            while True:
                await asyncio.sleep(_LOOK_EVERY)
                for backend, watch in [*self._watches.items()]:
                    if backend.is_paused or not self._has_stayed_up(backend, watch.up_since):
                        self._let_go(backend)  # it is its owner's now
                    elif await self._is_due(backend, watch):
                        self._let_go(backend)
                        self._scheduler.set_falling_asleep(backend, True, monotonic())
                        hooks.create_task(self._put_to_sleep(backend))
                    else:
                        step = _TRUSTED_FOR / 3
                        self._stored.set(backend.name, _Woken(time.time() // step * step))
                await self._stored.save()

    def _let_go(self, backend: Backend) -> None:
        del self._watches[backend]
        self._stored.set(backend.name, None)

    def _has_stayed_up(self, backend: Backend, since: float) -> bool:
        is_up = backend.health.is_reachable and backend in self._scheduler.pool
        return is_up and backend.health.up_since == since

    async def _is_due(self, backend: Backend, watch: _Watch) -> bool:
        if not _is_idle(backend, watch):
            return False
        await self._monitor.await_loaded(backend)
        return _is_idle(backend, watch) and not backend.is_paused

    async def _put_to_sleep(self, backend: Backend) -> None:
        """The hook may well fail by its own success, as ssh does when the machine goes."""
        up_since, deadline = backend.health.up_since, monotonic() + _DOWN_WITHIN
        log.info("putting %s back to sleep", backend.name)
        try:
            failure = await run_hook(backend.settings.sleep) if backend.settings.sleep else ""
            if failure:
                self._failures[backend] = up_since, f"its sleep hook {failure}"
            while self._has_stayed_up(backend, up_since) and monotonic() < deadline:
                self._monitor.probe_now(backend)
                await asyncio.sleep(_LOOK_EVERY)
            if not failure:
                self._failures[backend] = up_since, "its sleep hook ran, and it still answers"
        finally:
            self._scheduler.set_falling_asleep(backend, False, monotonic())


def _is_idle(backend: Backend, watch: _Watch) -> bool:
    """Any use of an Ollama moves that model's expiry, and one in use outlives its expiry."""
    expiries = {model: info.stamp for model, info in backend.loaded.items()}
    is_overdue = backend.server.is_ollama and any(e < time.time() for e in expiries.values())
    is_used = is_overdue or bool(expiries.items() - watch.expiries.items())
    if is_used or backend.in_flight or backend.changes or backend.is_draining:
        watch.active_at = monotonic()
    watch.expiries, sleep = expiries, backend.settings.sleep
    return sleep is not None and monotonic() > max(watch.active_at, backend.used_at) + sleep.after
