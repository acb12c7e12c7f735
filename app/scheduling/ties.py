"""Chooses between backends that have equally few requests in flight."""

from collections.abc import Sequence

from app.scheduling import forecast
from app.scheduling.demand import Demand
from app.scheduling.state import Runner

_REASONS = (
    "faster",
    "cached",
    "spares-cache",
    "loaded",
    "evicts-nothing",
    "spares-cache",
    "spares-cache",
    "turn",
)
"""The `why` of each place in a preference."""
_CLEARLY_SLOWER = 3
_NOTICEABLE = 0.05
_MEASURED_FOR = 600.0
"""After this long a slow backend gets another request, in case it has been mended."""


def break_tie(tied: Sequence[Runner], demand: Demand, now: float) -> tuple[Runner, str]:
    options, slow = demand.constraints.options, _clearly_slower(tied, demand, now)
    loaded = [runner.is_loaded_for(options) for runner in tied]
    load_time = 0 if all(loaded) else forecast.load_time(tied[loaded.index(False)])

    is_one_message = len(demand.prompt.prefixes) == 1

    def preference(runner: Runner, is_loaded: bool) -> tuple[float, ...]:
        cached_size = runner.caches.cached_size(demand.prompt) if is_loaded else 0
        displaced = None if cached_size else runner.caches.displaced(now)
        chance = displaced.reuse_probability if displaced else 0
        # A dialogue is spared at any cost, since it would be read again at every turn.
        is_costly = chance and load_time and forecast.cache_loss(runner, now) > load_time
        is_precious = chance == 1 or is_costly
        evicts = not is_loaded and runner.backend.memory.victim(runner.model, runner.info.size)
        return (
            runner in slow,
            -cached_size,
            chance if is_precious else 0,
            not is_loaded,
            bool(evicts),
            chance,
            # Requests for a title or tags keep to the slot of the last, and spare the chat's.
            -displaced.used if displaced and is_one_message and 0 < chance < 0.5 else 0,
            runner.backend.last_turn,
        )

    ranked = sorted((each, i) for i, each in enumerate(map(preference, tied, loaded)))
    (best, index), (second, _), *_ = ranked
    deciding = (why for why, a, b in zip(_REASONS, best, second, strict=True) if a != b)
    return tied[index], next(deciding, "turn")


def _clearly_slower(tied: Sequence[Runner], demand: Demand, now: float) -> set[Runner]:
    has_gpu = any(each.backend.has_gpu and not each.is_on_cpu for each in tied)
    slow = {each for each in tied if has_gpu and each.is_on_cpu and not each.speed.measured_at}
    times = {
        each: forecast.run_time(each, demand, 0)
        for each in tied
        if each.speed.is_known(demand.generates)
    }
    best = min(times.values(), default=0)
    for runner, seconds in times.items():
        is_recent = now - runner.speed.measured_at < _MEASURED_FOR
        if is_recent and seconds > _CLEARLY_SLOWER * best + _NOTICEABLE:
            with_cache = forecast.run_time(runner, demand, runner.caches.cached_size(demand.prompt))
            slow |= {runner} if with_cache > best else set()
    return slow
