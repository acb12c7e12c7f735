"""Serves models that do not fit on a backend together in runs, so that it loads each seldom.

No API tells what fits. A backend is taken to fit anything until it is seen to unload one model for
another. Finding that out wastes a load, so the fleet makes one such co-load probe at a time.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import inf

from app.scheduling.estimates import forecast
from app.scheduling.pool import BackendPool
from app.scheduling.queue.lanes import ModelQueue
from app.scheduling.state import Backend, Lease, Runner

_LOADS_A_RUN = 12
"""A run may keep a backlog waiting for this many load times, and a few calls for one."""
_FEW = 2
_LONGEST_RUN = 120.0
_LOADS_A_PROBE = 4
_LOADS_OVERDUE = 2
"""A load that has taken this many times its forecast is probably waiting for room."""


class Swaps:
    def __init__(self, pool: BackendPool, queues: Mapping[str, ModelQueue]):
        self._pool = pool
        self._queues = queues
        self._last_overflow: tuple[int, float] | None = None
        """The bytes that a backend last could not hold, and when. For one run, others heed it."""
        self._probe: Runner | None = None
        self._probe_ends = 0.0
        self._load_due: dict[Runner, float] = {}
        """For each that is loading beside busy models with which it may not fit."""

    def may_hold_back(self, now: float) -> bool:
        return bool(self._last_overflow or self._load_due) or now < self._probe_ends

    def load_began(self, runner: Runner, now: float) -> None:
        if not _is_unproven(runner):
            return
        if runner.backend.server.is_ollama:
            self._load_due[runner] = now + _LOADS_OVERDUE * forecast.load_time(runner)
        if now >= self._probe_ends and runner is not self._probe:  # it may reload for ever
            self._probe = runner
            self._probe_ends = now + _LOADS_A_PROBE * forecast.load_time(runner)

    def loaded_listed(self, backend: Backend, knew_before: bool, now: float) -> list[Lease]:
        """Returns the requests that wait inside it for a swap that has only now been foreseen."""
        self._load_due = {each: due for each, due in self._load_due.items() if _is_loading(each)}
        if self._probe and self._probe.backend is backend and self._probe.model in backend.loaded:
            self._probe, self._probe_ends = None, 0
        if knew_before or not backend.memory.min_overflow_bytes:
            return []
        self._last_overflow = backend.memory.min_overflow_bytes, now
        waiting = ((each, each.runner) for each in backend.leases if not each.first_byte_at)
        return [e for e, own in waiting if own and own.model not in backend.loaded and rivals(own)]

    def held_back(self, candidates: Sequence[Runner], now: float) -> list[Runner]:
        """Of one call's candidates."""
        running = [each for each in candidates if each.in_flight]
        return [each for each in candidates if self._must_wait(each, running, now)]

    def waiting_rivals(self, runner: Runner) -> list[Runner]:
        if not (overflow := runner.backend.memory.min_overflow_bytes):
            return []
        others = (
            runner.backend.runners.get(model) for model in self._queues if model != runner.model
        )
        return [each for each in others if each and _size({runner, each, *_busy(each)}) >= overflow]

    def _must_wait(self, runner: Runner, running: list[Runner], now: float) -> bool:
        if runner.leases and self._may_block_a_load(runner, now):
            return True
        if not runner.backend.memory.min_overflow_bytes:
            return self._should_spare_a_probe(runner, running, now)
        if rivals(runner):
            return True
        if runner.backend.memory.last_used(runner.model) is None:
            return bool(running) and self._ends_before_a_load(runner, running)
        return any(self._is_due(other, runner, now) for other in self.waiting_rivals(runner))

    def _may_block_a_load(self, runner: Runner, now: float) -> bool:
        """Ollama unloads only an idle model, and one with a backlog would never be idle."""
        return runner not in self._load_due and any(
            now > due and each.backend is runner.backend and _is_loading(each)
            for each, due in self._load_due.items()
        )

    def _should_spare_a_probe(self, runner: Runner, running: list[Runner], now: float) -> bool:
        """A model that is being served, or has a backlog, can wait for the verdict and heed it."""
        if runner.leases or not _is_unproven(runner):
            return False
        size, since = self._last_overflow or (inf, 0)
        is_recent = now - since < min(_LOADS_A_RUN * forecast.load_time(runner), _LONGEST_RUN)
        if now >= self._probe_ends and not (is_recent and _size([runner, *_busy(runner)]) >= size):
            return False
        return bool(running) or len(self._queues.get(runner.model, ())) > _FEW

    def _ends_before_a_load(self, runner: Runner, running: list[Runner]) -> bool:
        """Whether the backlog would be gone before this copy could answer any of it."""
        timed = [each for each in running if each.speed.slot_time.value]
        if not timed or not runner.backend.memory.victim(runner.model, runner.info.size):
            return False
        waiting = len(self._queues.get(runner.model, ()))
        rate = sum(each.slots.count / each.speed.slot_time.value for each in timed)
        return (waiting + 1) / rate < forecast.load_time(runner)

    def _is_due(self, other: Runner, resident: Runner, now: float) -> bool:
        """Whether the resident model's run should end for the other's."""
        queue, own = self._queues[other.model], self._queues.get(resident.model)
        loads = _LOADS_A_RUN if len(queue) > _FEW else 1
        patience = min(loads * forecast.load_time(other), _LONGEST_RUN)
        for lane in queue.lanes.values():
            waited = now - max(lane.served, resident.backend.memory.last_load)
            is_urgent = own is not None and lane.priority < own.best_priority
            if is_urgent or waited > patience:
                candidates = self._pool.candidates(lane.constraints, now)
                if other in candidates and not any(each.in_flight for each in candidates):
                    return True
        return False


def rivals(runner: Runner) -> list[Runner]:
    """The busy models that would have to stop for this one to run."""
    overflow = runner.backend.memory.min_overflow_bytes
    busy = _busy(runner) if overflow and runner.backend.leases else []
    return busy if busy and _size([runner, *busy]) >= (overflow or 0) else []


def _is_unproven(runner: Runner) -> bool:
    """Whether it would run beside models with which the backend has never been seen to hold it."""
    busy = _busy(runner) if len(runner.backend.leases) > len(runner.leases) else []
    return bool(busy) and _size([runner, *busy]) > runner.backend.memory.max_resident_bytes


def _is_loading(runner: Runner) -> bool:
    is_awaited = any(each.is_cold and not each.first_byte_at for each in runner.leases)
    return is_awaited and runner.model not in runner.backend.loaded


def _busy(runner: Runner) -> list[Runner]:
    runners = dict.fromkeys(lease.runner for lease in runner.backend.leases)
    return [each for each in runners if each and each is not runner]


def _size(runners: Iterable[Runner]) -> int:
    return sum(each.info.size for each in runners)
