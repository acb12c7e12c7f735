"""Chooses the low-priority work that gives way to a call that would wait long behind it."""

from collections.abc import Sequence

from app.scheduling import forecast, swaps
from app.scheduling.demand import Priority
from app.scheduling.state import Lease, Runner

PATIENCE = 1.0


def may_go_ahead(runner: Runner, priority: Priority, now: float) -> bool:
    """Once requests are inside the server, their order is out of Corral's hands."""
    low = [lease for lease in runner.leases if lease.demand.priority is Priority.LOW]
    if priority is Priority.LOW:  # it could beat a request that was sent just before it to the slot
        return all(lease.first_byte_at or lease in low for lease in runner.leases)
    return not low or forecast.time_to_a_slot(runner, now) <= PATIENCE


def victims(candidates: Sequence[Runner], waited: float, now: float) -> list[Lease]:
    """The leases that must end for one call to start. None if it will soon start anyway."""
    if any(lease.is_leaving for each in candidates for lease in each.backend.leases):
        return []
    if waited + min((_wait(each, now) for each in candidates), default=0) <= PATIENCE:
        return []
    options = [leases for each in candidates if (leases := _in_the_way(each, now))]
    return min(options, key=lambda leases: sum(_loss(each, now) for each in leases), default=[])


def blockers(waiter: Lease, now: float) -> list[Lease]:
    """The same for a request that was sent ahead, and waits inside the server."""
    runner = waiter.runner
    if not runner or not waiter.is_ahead or waiter.first_byte_at:
        return []
    if waiter.demand.priority is Priority.LOW or any(each.is_leaving for each in runner.leases):
        return []
    low = [each for each in runner.leases if _can_give_way(each)]
    running = [each for each in low if not each.is_ahead]
    soonest = min((forecast.time_left(each, now) for each in running), default=None)
    if soonest is None or now - waiter.granted + soonest <= PATIENCE:
        return []
    ahead = [each for each in low if each.is_ahead]
    return [*ahead, min(running, key=lambda lease: _loss(lease, now))]


def _wait(runner: Runner, now: float) -> float:
    others = (
        forecast.time_left(lease, now) for each in swaps.rivals(runner) for lease in each.leases
    )
    return max(others, default=forecast.time_to_a_slot(runner, now))


def _in_the_way(runner: Runner, now: float) -> list[Lease]:
    if rivals := swaps.rivals(runner):
        leases = [lease for each in rivals for lease in each.leases]
        return leases if all(map(_can_give_way, leases)) else []
    if runner.has_room:
        return []
    # Those that were sent ahead would take the freed slot inside the server.
    ahead = [lease for lease in runner.leases if lease.is_ahead]
    running = [lease for lease in runner.leases if not lease.is_ahead and _can_give_way(lease)]
    if not running or not all(map(_can_give_way, ahead)):
        return []
    return [*ahead, min(running, key=lambda lease: _loss(lease, now))]


def _can_give_way(lease: Lease) -> bool:
    demand = lease.demand
    return (
        demand.priority is Priority.LOW
        and demand.may_be_displaced
        and bool(lease.holder and lease.holder.can_stop())
    )


def _loss(lease: Lease, now: float) -> float:
    """A stream goes on from its text, and loses only the reading of its prompt."""
    if lease.is_ahead:
        return 0
    return (lease.first_byte_at if lease.chunks_received else now) - lease.started
