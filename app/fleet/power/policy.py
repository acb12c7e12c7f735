"""When a sleeping backend is worth waking. It does no I/O, and is told the time."""

from app.scheduling.estimates import forecast
from app.scheduling.policy import filters
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend

USUAL_START = 30.0
"""Seconds from the hook to the first answered probe, until they have been measured."""


def may_be_woken(backend: Backend) -> bool:
    return backend.is_asleep and not backend.is_withdrawn


def backlogs_outlasting(
    start: float, backend: Backend, scheduler: Scheduler, now: float
) -> set[str]:
    """The models whose queues would still be there once it had started, and loaded them."""
    models = set()
    for model in scheduler.queues.keys() & backend.runners.keys():
        runner, lanes = backend.runners[model], scheduler.queues[model].lanes.values()
        if own := [each for each in lanes if filters.is_suitable(runner, each.constraints)]:
            awake = scheduler.pool.candidates(own[0].constraints, now)
            slots = sum(each.slots.count for each in awake)
            work = sum(len(each.tickets) for each in own) * runner.fleet_speed.slot_time.value
            # Where the forecast has proved wrong, a wait is taken to last as long again.
            oldest = min(each.tickets[0].submitted for each in own)
            waited = now - max([oldest, *(each.backend.health.up_since for each in awake)])
            if slots and max(work / slots, waited) > start + forecast.load_time(runner):
                models.add(model)
    return models
