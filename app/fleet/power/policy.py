"""When a sleeping backend is worth waking. It does no I/O, and is told the time."""

from app.scheduling.demand import Constraints
from app.scheduling.estimates import forecast
from app.scheduling.policy import filters
from app.scheduling.pool import BackendPool
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Runner

USUAL_START = 30.0
"""Seconds from the hook to the first answered probe, until they have been measured."""


def may_be_woken(backend: Backend) -> bool:
    return backend.is_asleep and not backend.is_withdrawn


def backlogs_outlasting(
    start: float, backend: Backend, scheduler: Scheduler, now: float
) -> set[str]:
    """The models whose queues would still be there once it had started, and loaded them."""
    models, pool = set(), scheduler.pool
    for model in scheduler.queues.keys() & backend.runners.keys():
        runner, lanes = backend.runners[model], scheduler.queues[model].lanes.values()
        if own := [each for each in lanes if _would_take(runner, each.constraints, pool, now)]:
            awake = pool.candidates(own[0].constraints, now)
            slots = sum(each.slots.count for each in awake)
            work = sum(len(each.tickets) for each in own) * runner.fleet_speed.slot_time.value
            # Where the forecast has proved wrong, a wait is taken to last as long again.
            oldest = min(each.tickets[0].submitted for each in own)
            waited = now - max([oldest, *(each.backend.health.up_since for each in awake)])
            if slots and max(work / slots, waited) > start + forecast.load_time(runner):
                models.add(model)
    return models


def _would_take(runner: Runner, wanted: Constraints, pool: BackendPool, now: float) -> bool:
    rivals = [runner, *pool.candidates(wanted, now)]
    return filters.is_suitable(runner, wanted) and runner in filters.preferred(rivals, wanted, now)
