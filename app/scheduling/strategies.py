"""The three ways to choose a backend.

A strategy names the runner that it wants. If that one is full, the call goes on waiting.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from app.scheduling import forecast
from app.scheduling.caches import reuse_probability
from app.scheduling.demand import Demand
from app.scheduling.state import Runner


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
_TIE_BREAKS = ("cached", "spares-cache", "loaded", "evicts-nothing", "turn")


def least_inflight(context: PickContext) -> Choice:
    ready, demand, now = context.ready, context.demand, context.now
    if len(ready) == 1:
        return ready[0], "only-free"
    loads = [(each.backend.in_flight + 1) / each.backend.settings.weight for each in ready]
    least = min(loads) * (1 + 1e-9)  # 3 / 0.6 and 2 / 0.4 must tie
    tied = [runner for runner, load in zip(ready, loads, strict=True) if load <= least]
    if len(tied) == 1:
        return tied[0], "least-inflight"

    def preference(runner: Runner) -> tuple[float, ...]:
        memory = runner.backend.memory
        is_loaded = runner.is_loaded_for(demand.constraints.options)
        cached_size = runner.caches.cached_size(demand.prompt) if is_loaded else 0
        return (
            -cached_size,
            0 if cached_size else reuse_probability(runner.caches.displaced(now)),
            not is_loaded,
            not is_loaded and memory.victim(runner.model, runner.info.size) is not None,
            runner.backend.last_turn,
        )

    (best, index), (second, _), *_ = sorted((preference(each), i) for i, each in enumerate(tied))
    deciding = (why for why, a, b in zip(_TIE_BREAKS, best, second, strict=True) if a != b)
    return tied[index], next(deciding, "turn")


def fastest(context: PickContext) -> Choice:
    demand, now = context.demand, context.now
    tier = context.ready[0].backend.settings.tier
    runners = [each for each in context.candidates if each.backend.settings.tier <= tier]
    if len(runners) == 1:
        return runners[0], "only-free"

    busy = [runner for runner in runners if not runner.has_room]
    rate = sum(each.slots.count / (forecast.run_time(each, demand, 0) or 1e-3) for each in busy)
    backlog = context.queued_before / rate if busy else 0

    def finish(runner: Runner) -> tuple[float, int]:
        seconds = forecast.time_once_granted(runner, demand, now)
        if not runner.has_room:
            # Time already spent waiting counts against waiting on, so a wrong forecast can at
            # most double the cost.
            seconds += forecast.time_to_a_slot(runner, now) + backlog + context.passed_up_for / 2
        return seconds, runner.backend.last_turn

    # Forecasting is the costly part on a large fleet, so only a few that need a load compete.
    warm = [each for each in runners if each.is_loaded_for(demand.constraints.options)]
    cold = sorted(set(runners) - set(warm), key=_readiness_to_load)[:_COLD_CONTENDERS]
    best = min(warm + cold, key=finish)
    if best in cold:
        return best, "worth-loading"
    return best, "cached" if best.caches.cached_size(demand.prompt) else "fastest"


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
