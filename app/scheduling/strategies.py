"""The three ways to choose a backend.

A strategy names the runner that it wants. If that one is full, the call goes on waiting.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from app.scheduling import forecast
from app.scheduling.demand import Demand
from app.scheduling.state import Runner
from app.scheduling.ties import break_tie


class PickContext(NamedTuple):
    demand: Demand
    ready: Sequence[Runner]
    """The runners that could take it now, all of one tier. Never empty."""
    candidates: Sequence[Runner]
    """Those and the others that suit it, full or not."""
    queued_before: int
    """Calls for this model that would get a busy runner first."""
    passed_up_for: float
    """How long it has already waited beside a ready runner."""
    now: float


Choice = tuple[Runner, str]
"""The runner, and why."""

_COLD_CONTENDERS = 8
_LOADS_EARNED_BY = 5
"""An unmeasured backend is tried once answers have taken this many times its load."""


def least_inflight(context: PickContext) -> Choice:
    ready = context.ready
    if len(ready) == 1:
        return ready[0], "only-free"
    loads = [(each.backend.in_flight + 1) / each.backend.settings.weight for each in ready]
    least = min(loads) * (1 + 1e-9)  # 3 / 0.6 and 2 / 0.4 must tie
    tied = [runner for runner, load in zip(ready, loads, strict=True) if load <= least]
    if len(tied) == 1:
        return tied[0], "least-inflight"
    return break_tie(tied, context.demand, context.now)


def fastest(context: PickContext) -> Choice:
    demand, runners = context.demand, _in_reach(context)
    if len(runners) == 1:
        return runners[0], "only-free"
    finishes = finish_times(context)
    cached = {each: each.caches.cached_size(demand.prompt) for each in finishes}
    most_cached = max(cached.values())

    def cost(runner: Runner) -> tuple[float, int]:
        """Reading a prompt again counts twice, since that runner's own chats wait for it too."""
        repeated = forecast.reading_time(runner, most_cached - cached[runner])
        return finishes[runner] + repeated, runner.backend.last_turn

    best = min(finishes, key=cost)
    is_cached = cached[best]
    if not is_cached and (unmeasured := _worth_measuring(context)):
        return unmeasured, "unmeasured"
    if not best.is_loaded_for(demand.constraints.options):
        return best, "worth-loading"
    return best, "cached" if is_cached else "fastest"


def finish_times(context: PickContext) -> dict[Runner, float]:
    """Seconds from now, on each runner that could win."""
    demand, now, runners = context.demand, context.now, _in_reach(context)
    busy = [runner for runner in runners if not runner.has_room]
    rate = sum(each.slots.count / (_usual_run_time(each, demand) or 1e-3) for each in busy)
    backlog = context.queued_before / rate if busy else 0

    def finish(runner: Runner) -> float:
        seconds = forecast.time_once_granted(runner, demand, now)
        if not runner.has_room:
            # Time already spent waiting counts against waiting on, so a wrong forecast can at
            # most double the cost.
            seconds += forecast.time_to_a_slot(runner, now) + backlog + context.passed_up_for / 2
        return seconds

    # Forecasting is the costly part on a large fleet, so only a few that need a load compete.
    warm = [each for each in runners if each.is_loaded_for(demand.constraints.options)]
    cold = sorted(set(runners) - set(warm), key=_readiness_to_load)[:_COLD_CONTENDERS]
    return {runner: finish(runner) for runner in warm + cold}


def _usual_run_time(runner: Runner, demand: Demand) -> float:
    return runner.speed.slot_time.value or forecast.run_time(runner, demand, 0)


def _in_reach(context: PickContext) -> list[Runner]:
    tier = context.ready[0].backend.settings.tier
    return [each for each in context.candidates if each.backend.settings.tier <= tier]


def _worth_measuring(context: PickContext) -> Runner | None:
    """Otherwise the first backend to answer would keep all of a light load, however slow it is."""
    for runner in context.ready:
        backend = runner.backend
        is_new = not runner.speed.measured_at and not backend.in_flight
        if is_new and not backend.memory.victim(runner.model, runner.info.size):
            is_loaded = runner.is_loaded_for(context.demand.constraints.options)
            cost = 0 if is_loaded else _LOADS_EARNED_BY * forecast.load_time(runner)
            if runner.fleet_speed.busy_seconds > max(cost, 0.1):
                return runner
    return None


def _readiness_to_load(runner: Runner) -> tuple[int, int, str]:
    return runner.backend.in_flight, runner.backend.last_turn, runner.backend.name


def weighted(context: PickContext) -> Choice:
    """Smooth round robin: the runner furthest behind its share is next."""
    sharers = _sharers(context)
    return max(sharers, key=lambda each: each.credit + each.backend.settings.weight), "share"


def charge_share(context: PickContext, chosen: Runner) -> None:
    for runner in _sharers(context):
        runner.credit += runner.backend.settings.weight
        chosen.credit -= runner.backend.settings.weight


def _sharers(context: PickContext) -> list[Runner]:
    tier = context.ready[0].backend.settings.tier
    return [each for each in context.candidates if each.backend.settings.tier == tier]


STRATEGIES: dict[str, Callable[[PickContext], Choice]] = {
    "least-inflight": least_inflight,
    "fastest": fastest,
    "weighted": weighted,
}
