"""The one cost: the seconds that a call would take on a runner, and would add to other calls."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from app.scheduling.demand import Demand
from app.scheduling.estimates import forecast
from app.scheduling.estimates.speed import context_slowness
from app.scheduling.state import Runner

_CROWDING = 0.2
"""Each further answer in a runner's slots slows the others by this share."""
_NOISE, _UNNOTICEABLE = 1.1, 0.05
"""Speeds within this ratio, or this many seconds, count as equal, so like machines take turns."""
_SHARED_MINUTES, _TRIAL_MINUTES = 1, 10
"""So many minutes' calls share a load into spare room; more, if it will show a runner's speed."""
_READING_AGAIN = 2
"""What another runner has cached counts so often: it holds up the calls behind it too."""
_IMPATIENCE = 0.5
"""Time already spent waiting counts against waiting on, in case the forecast is wrong."""
_MAY_NOT_FIT = 0.1
"""The chance given to an eviction that has never been seen. Only trying shows what fits."""
_LEAST_PER_CHARACTER = 1e-5
"""So that a cache counts for something on the very fastest machine."""


class Case(Struct, frozen=True):
    demand: Demand
    now: float
    planned: Mapping[Runner, float] = {}
    """The seconds of the calls ahead in the queue that are waiting for each runner."""
    passed_up_for: float = 0
    """How long it has already waited beside a ready runner."""
    is_queued: bool = False
    """Then a free slot will be filled by some call, whether by this one or not."""

    def is_warm(self, runner: Runner) -> bool:
        return runner.is_loaded_for(self.demand.constraints.options)

    def cached_size(self, runner: Runner) -> int:
        return runner.caches.cached_size(self.demand.prompt) if self.is_warm(runner) else 0


class Seconds(NamedTuple):
    """The total, and its parts. Each of those is named for the `why` that it gives."""

    total: float
    fastest: float = 0
    """Waiting for a slot, and sharing the processor."""
    faster: float = 0
    """Reading what no runner has cached, and writing."""
    cached: float = 0
    """Reading what another has cached."""
    loaded: float = 0
    evicts_nothing: float = 0
    spares_cache: float = 0

    def advantage_over(self, other: "Seconds") -> str:
        _, name = max(
            (theirs - own, name)
            for name, own, theirs in [*zip(self._fields, self, other, strict=True)][1:]
        )
        return name.replace("_", "-")


def seconds(runners: Sequence[Runner], case: Case) -> list[Seconds]:
    demand, now = case.demand, case.now
    tokens, size = forecast.answer_tokens(runners[0], demand), demand.prompt.size
    tokens *= context_slowness(size)
    per_token = _levelled([forecast.per_token(each, now) for each in runners], tokens)
    per_character = _levelled([forecast.per_character(each, now) for each in runners], size)
    cached = [*map(case.cached_size, runners)]
    return [
        _seconds(
            runner, case, max(reading, _LEAST_PER_CHARACTER), writing * tokens, own, max(cached)
        )
        for runner, reading, writing, own in zip(
            runners, per_character, per_token, cached, strict=True
        )
    ]


def _levelled(rates: list[float], amount: float) -> list[float]:
    best = min(rates)
    return [best if (each - best * _NOISE) * amount < _UNNOTICEABLE else each for each in rates]


def _seconds(
    runner: Runner, case: Case, per_character: float, writing: float, cached: int, most_cached: int
) -> Seconds:
    prompt, now, load, eviction, lost = case.demand.prompt, case.now, 0.0, 0.0, 0.0
    reading = per_character * forecast.unread(prompt.size, cached)
    again = per_character * forecast.unread(most_cached, cached)
    if case.is_warm(runner):
        lost = per_character * runner.caches.loss(prompt, runner.slots.count, now)
        lost *= _chance_of_a_sequel(runner)
    else:
        load, eviction = _loading(runner, now)
    wait = _waiting(runner, case, reading, writing) if runner.backend.in_flight else 0
    parts = wait, reading + writing - again, again * _READING_AGAIN, load, eviction, lost
    return Seconds(sum(parts), *parts)


def _chance_of_a_sequel(runner: Runner) -> float:
    """Squared, since where few chats go on, most are evicted before they do."""
    return runner.fleet_speed.sequels**2


def _waiting(runner: Runner, case: Case, reading: float, writing: float) -> float:
    now, wait = case.now, 0.0
    if not runner.has_room:
        wait = forecast.time_to_a_slot(runner, now) + case.planned.get(runner, 0)
        wait += case.passed_up_for * _IMPATIENCE
    elif (first := next(iter(runner.leases), None)) and first.is_cold and not first.first_byte_at:
        wait = max(forecast.load_time(runner) - (now - first.started), 0)
    wait += 0 if case.is_queued else _crowding(runner, reading, writing)
    return wait + _other_models(runner, reading + writing, now)


def _crowding(runner: Runner, reading: float, writing: float) -> float:
    """Those in its other slots wait while it reads, and then all write more slowly."""
    return min(runner.in_flight, runner.slots.count - 1) * (reading + 2 * _CROWDING * writing)


def _other_models(runner: Runner, work: float, now: float) -> float:
    """They take turns on the processor, and both lose by it."""
    backend = runner.backend
    for lease in backend.leases if len(backend.leases) > len(runner.leases) else ():
        if lease.runner is not runner:
            return 2 * min(work, forecast.time_left(lease, now))
    return 0


def _loading(runner: Runner, now: float) -> tuple[float, float]:
    """The load, and what it costs the model that has to go."""
    memory, fleet, load = runner.backend.memory, runner.fleet_speed, forecast.load_time(runner)
    is_a_trial = fleet.slot_time.value and not runner.speed.measured_at
    sharers = fleet.calls_a_minute(now) * (_TRIAL_MINUTES if is_a_trial else _SHARED_MINUTES)
    shared = load / max(sharers, 1)
    victim = memory.victim(runner.model, runner.info.size)
    evicted = runner.backend.runners.get(victim or runner.model)
    if not evicted or memory.last_used(evicted.model) is None:
        return shared, 0
    chance = _MAY_NOT_FIT if victim and not memory.is_known_to_overflow(runner.info.size) else 1
    return shared + (load - shared) * chance, _eviction(evicted, now) * chance + _UNNOTICEABLE


def _eviction(evicted: Runner, now: float) -> float:
    busy_for = max((forecast.time_left(lease, now) for lease in evicted.leases), default=0)
    wanted = min(evicted.fleet_speed.calls_a_minute(now), 1)
    copies = evicted.backend.memory.copies[evicted.model]
    # The last copy will have to be loaded again, and will evict another model in its turn.
    return busy_for + wanted * forecast.load_time(evicted) * (2 if copies <= 1 else 0.5 / copies)
