"""Wakes a sleeping backend for a call that no other can take, or for a backlog."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from app.fleet.monitor import Monitor
from app.fleet.power.policy import USUAL_START, backlogs_outlasting, may_be_woken
from app.fleet.problems import Problem
from app.runtime.services import Service
from app.runtime.tasks import cancel_all
from app.scheduling.demand import Constraints
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings.hooks import WakeSettings
from app.telemetry.logs import log
from app.upstream.hooks import run_hook

_LOOK_EVERY = 0.5
_ASK_AGAIN_AFTER = 5.0
"""It may have been paused meanwhile, or have come up without the model."""
_PACKET_EVERY = 5.0
"""A packet may be lost. Other hooks run once, since they might toggle the power."""
_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 3600.0


@dataclass
class _Tries:
    began: float = -1
    deadline: float = -1
    failures: int = 0
    """In a row, counting the latest try until it succeeds."""
    hook_failure: str = ""
    start_seconds: float = USUAL_START

    @property
    def next_at(self) -> float:
        return self.deadline + min(_FIRST_PAUSE * 2.0 ** min(self.failures - 1, 10), _LONGEST_PAUSE)


class Waker(Service):
    is_exclusive = True

    def __init__(self, scheduler: Scheduler, monitor: Monitor):
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._monitor = monitor
        self._tries: WeakKeyDictionary[Backend, _Tries] = WeakKeyDictionary()
        self._tasks: dict[Backend, asyncio.Task[None]] = {}
        self.on_woken: Callable[[Backend], None] = lambda backend: None

    def wakeable(self, wanted: Constraints) -> list[Backend]:
        """Those that could take the call, and are worth waiting for. The best comes first."""
        absent = self._pool.holding(wanted, is_available=False) if wanted.takes_slot else ()
        return sorted(filter(self._is_worth_trying, absent), key=self._rank)

    def wake_for(self, wanted: Iterable[Constraints], tried: set[Backend]) -> float:
        """Returns when the call should ask again, or zero. Each is tried once for a call."""
        for backend in (each for constraints in wanted for each in self.wakeable(constraints)):
            if backend.is_falling_asleep:
                return monotonic() + _LOOK_EVERY
            if backend not in tried or self.is_waking(backend):
                tried.add(backend)
                self.wake(backend, "a request")
                return min(self._tries[backend].deadline, monotonic() + _ASK_AGAIN_AFTER)
        return 0

    def wake(self, backend: Backend, why: str) -> None:
        tries, settings = self._tries.setdefault(backend, _Tries()), backend.settings.wake
        if settings and not self.is_waking(backend):
            log.info("waking %s for %s", backend.name, why)
            tries.failures, tries.hook_failure = self._failures(backend) + 1, ""
            tries.began, tries.deadline = monotonic(), monotonic() + settings.timeout
            if former := self._tasks.get(backend):
                former.cancel()
            self._tasks[backend] = asyncio.create_task(self._wake(backend, settings, tries))

    def is_waking(self, backend: Backend) -> bool:
        return bool(self._failures(backend)) and monotonic() < self._tries[backend].deadline

    def failure(self, backend: Backend) -> str:
        """The end of a sentence that begins with its name, if the last try has failed."""
        if not self._failures(backend) or self.is_waking(backend):
            return ""
        tries = self._tries[backend]
        return f"did not wake within {tries.deadline - tries.began:g}s (wake.timeout)"

    def problems(self) -> Iterator[Problem]:
        for backend, tries in self._tries.items():
            hook = self._failures(backend) and tries.hook_failure
            causes = [self.failure(backend), hook and f"has a wake hook that {hook}"]
            if any(causes) and backend in self._pool:
                advice = (
                    f"it is tried less and less often, or at once by `corral wake {backend.name}`"
                )
                text = f"{backend.name} {', and '.join(each for each in causes if each)}; {advice}"
                yield Problem("wake", backend.name, text)

    def add_to_status(self, status: dict[str, Any]) -> None:
        for entry in status["backends"]:
            entry["waking"] = self.is_waking(self._pool.backends[entry["name"]])

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if self._scheduler.queued:
                self._wake_for_backlogs()

    async def stop(self) -> None:
        await cancel_all(self._tasks.values())

    def _wake_for_backlogs(self) -> None:
        """One for each model at a time. The next is woken if a backlog remains."""
        asleep = [each for each in self._pool.backends.values() if each.is_asleep]
        helped = {model for each in filter(self.is_waking, asleep) for model in each.runners}
        for backend in sorted(filter(self._is_worth_trying, asleep), key=self._rank):
            start = self._tries.get(backend, _Tries()).start_seconds
            if backlogs_outlasting(start, backend, self._scheduler, monotonic()) - helped:
                self.wake(backend, "a backlog")
                helped |= backend.runners.keys()

    def _failures(self, backend: Backend) -> int:
        tries = self._tries.get(backend)
        is_failing = tries and backend.is_asleep and backend.health.up_since < tries.began
        return tries.failures if tries and is_failing else 0

    def _is_worth_trying(self, backend: Backend) -> bool:
        if not may_be_woken(backend):
            return backend.is_falling_asleep and not backend.is_withdrawn
        return not self.failure(backend) or monotonic() >= self._tries[backend].next_at

    def _rank(self, backend: Backend) -> tuple[bool, int, int]:
        return not self.is_waking(backend), self._failures(backend), backend.settings.tier

    async def _wake(self, backend: Backend, settings: WakeSettings, tries: _Tries) -> None:
        async def call() -> None:
            tries.hook_failure = await run_hook(settings)
            while settings.mac and self.is_waking(backend) and may_be_woken(backend):
                await asyncio.sleep(_PACKET_EVERY)
                if self.is_waking(backend) and may_be_woken(backend):
                    tries.hook_failure = await run_hook(settings)

        async with asyncio.TaskGroup() as group:
            group.create_task(call())
            was_paused = False
            while self.is_waking(backend):
                await asyncio.sleep(_LOOK_EVERY)
                was_paused |= backend.is_paused
                self._monitor.probe_now(backend)
            if backend.health.up_since >= tries.began:
                tries.start_seconds = backend.health.up_since - tries.began
                if not (tries.hook_failure or was_paused):  # or its owner may have switched it on
                    self.on_woken(backend)
