"""Ways to score the runners for a call. Each is a pure function, and the lowest score is best."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from app.scheduling.demand import Demand
from app.scheduling.estimates import forecast
from app.scheduling.state import Runner

_CLEARLY_SLOWER, _NOTICEABLE = 3, 0.05
_MEASURED_FOR = 600.0
"""After this long a slow backend gets another request, in case it has been mended."""
_COLD_CONTENDERS = 8
_LOADS_EARNED_BY = 5
"""An unmeasured backend is tried once answers have taken this many times its load."""


class Case(NamedTuple):
    demand: Demand
    queued_before: int
    """Calls for this model that would get a busy runner first."""
    passed_up_for: float
    """How long it has already waited beside a ready runner."""
    now: float

    def is_warm(self, runner: Runner) -> bool:
        return runner.is_loaded_for(self.demand.constraints.options)

    def cached_size(self, runner: Runner) -> int:
        return runner.caches.cached_size(self.demand.prompt) if self.is_warm(runner) else 0

    def evicts(self, runner: Runner) -> bool:
        return bool(runner.backend.memory.victim(runner.model, runner.info.size))


Cost = Callable[[Sequence[Runner], Case], Sequence[float]]


def in_flight(runners: Sequence[Runner], case: Case) -> list[float]:
    # Rounded, because 3 / 0.6 and 2 / 0.4 must tie.
    return [
        round((each.backend.in_flight + 1) / each.backend.settings.weight, 9) for each in runners
    ]


def clearly_slower(runners: Sequence[Runner], case: Case) -> list[bool]:
    demand = case.demand
    has_gpu = any(each.backend.has_gpu and not each.is_on_cpu for each in runners)
    known = (each for each in runners if each.speed.is_known(demand.generates))
    times = {each: forecast.run_time(each, demand, 0) for each in known}
    best = min(times.values(), default=0)

    def is_slower(runner: Runner) -> bool:
        if not runner.speed.measured_at:
            return has_gpu and runner.is_on_cpu
        return (
            case.now - runner.speed.measured_at < _MEASURED_FOR
            and times.get(runner, 0) > _CLEARLY_SLOWER * best + _NOTICEABLE
            and forecast.run_time(runner, demand, runner.caches.cached_size(demand.prompt)) > best
        )

    return [*map(is_slower, runners)]


def uncached(runners: Sequence[Runner], case: Case) -> list[float]:
    return [-case.cached_size(each) for each in runners]


def overwrites_cache(runners: Sequence[Runner], case: Case) -> list[float]:
    """The chance that the prompt which it would overwrite is wanted again."""
    lost = (None if case.cached_size(e) else e.caches.displaced(case.now) for e in runners)
    return [each.reuse_probability if each else 0 for each in lost]


def overwrites_costly_cache(runners: Sequence[Runner], case: Case) -> list[float]:
    """Better a load than to overwrite a cached chat, whose every turn would be read again."""
    load = next((forecast.load_time(each) for each in runners if not case.is_warm(each)), 0)
    return [
        chance if chance == 1 or (chance and 0 < load < forecast.cache_loss(each, case.now)) else 0
        for each, chance in zip(runners, overwrites_cache(runners, case), strict=True)
    ]


def needs_load(runners: Sequence[Runner], case: Case) -> list[bool]:
    return [not case.is_warm(each) for each in runners]


def evicts(runners: Sequence[Runner], case: Case) -> list[bool]:
    return [*map(case.evicts, runners)]


def older_side_request(runners: Sequence[Runner], case: Case) -> list[float]:
    """Requests for a title or tags keep to the slot of the last one, and spare the chat's."""
    is_one_message = len(case.demand.prompt.prefixes) == 1
    lost = (each.caches.displaced(case.now) if is_one_message else None for each in runners)
    return [-each.used if each and 0 < each.reuse_probability < 0.5 else 0 for each in lost]


def recently_used(runners: Sequence[Runner], case: Case) -> list[float]:
    return [each.backend.last_turn for each in runners]


def ahead_of_share(runners: Sequence[Runner], case: Case) -> list[float]:
    """Smooth round robin: the runner furthest behind its share is next."""
    return [-each.credit - each.backend.settings.weight for each in runners]


def not_worth_measuring(runners: Sequence[Runner], case: Case) -> list[bool]:
    """Otherwise the first backend to answer would keep all of a light load, however slow it is."""

    def is_due(runner: Runner) -> bool:
        is_new = not runner.speed.measured_at and not runner.backend.in_flight and runner.has_room
        if not is_new or case.evicts(runner) or any(map(case.cached_size, runners)):
            return False
        cost = 0 if case.is_warm(runner) else _LOADS_EARNED_BY * forecast.load_time(runner)
        return runner.fleet_speed.busy_seconds > max(cost, 0.1)

    first = next(filter(is_due, runners), None)
    return [each is not first for each in runners]


def finish_time(runners: Sequence[Runner], case: Case) -> list[float]:
    """Reading a prompt again counts twice, since that runner's own chats wait for it too."""
    finishes = finish_times(runners, case)
    cached = {each: each.caches.cached_size(case.demand.prompt) for each in finishes}
    most = max(cached.values())
    costs = {e: finishes[e] + forecast.reading_time(e, most - cached[e]) for e in finishes}
    return [costs.get(each, float("inf")) for each in runners]


def finish_times(runners: Sequence[Runner], case: Case) -> dict[Runner, float]:
    """Seconds from now, on each runner that could win."""
    demand, now = case.demand, case.now
    rate = sum(
        each.slots.count
        / (each.speed.slot_time.value or forecast.run_time(each, demand, 0) or 1e-3)
        for each in runners
        if not each.has_room
    )

    def finish(runner: Runner) -> float:
        seconds = forecast.time_once_granted(runner, demand, now)
        if not runner.has_room:
            # Time already spent waiting counts against waiting on, so a wrong forecast can at
            # most double the cost.
            backlog = case.queued_before / rate
            seconds += forecast.time_to_a_slot(runner, now) + backlog + case.passed_up_for / 2
        return seconds

    # Forecasting is the costly part on a large fleet, so only a few that need a load compete.
    warm = dict.fromkeys(filter(case.is_warm, runners))
    cold = [each for each in runners if each not in warm]
    cold.sort(key=lambda each: (each.backend.in_flight, each.backend.last_turn))
    return {runner: finish(runner) for runner in (*warm, *cold[:_COLD_CONTENDERS])}
