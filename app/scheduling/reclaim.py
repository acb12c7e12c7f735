"""Should a running attempt stop, or be raced? This is the one place that decides.

One rule of priority holds: a hedge gives way to any call that waits, and low-priority work to a
more urgent call. A slot that no call wants may hedge, or take over, a slow attempt.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from app.scheduling.demand import Demand, Priority
from app.scheduling.estimates import forecast
from app.scheduling.estimates.speed import context_slowness
from app.scheduling.policy import swaps
from app.scheduling.policy.picker import PATIENCE
from app.scheduling.policy.seconds import Case
from app.scheduling.policy.strategies import Strategy
from app.scheduling.pool import BackendPool
from app.scheduling.queue.lanes import ModelQueue
from app.scheduling.state import Backend, Lease, Runner

_MUCH_SOONER, _LEAST_GAIN = 2, 0.2
"""A hedge or a move must divide the time by the first, and save the second in seconds."""
_WORTH_RESCUING = 2.0
"""The same, where it may take a slot that another call could have had."""
_LOADS_OVERDUE = 3
_WAIT_FOR_UNKNOWN = 1.0
"""A backend of unknown speed gets at least this long before it is thought slow."""


class Claim(NamedTuple):
    """A call that waits: in the queue, inside a server, or on another replica."""

    runners: Sequence[Runner]
    priority: float
    waited: float


def queued_claims(pool: BackendPool, queue: ModelQueue, now: float) -> Iterator[Claim]:
    for lane in queue.lanes.values():
        waited = now - lane.tickets[0].submitted
        yield Claim(pool.candidates(lane.constraints, now), lane.priority, waited)


def outside_claims(pool: BackendPool, wanted: dict[Runner, float], now: float) -> Iterator[Claim]:
    """Other replicas' wishes stay on record for a moment after they have been met."""
    yield from (Claim([e], wanted[e], 0) for e in wanted if now - e.preempted_at > PATIENCE)
    for lease in pool.leases():
        if lease.runner and lease.queued_upstream and not lease.first_byte_at:
            yield Claim([lease.runner], lease.demand.priority, now - lease.granted)


def in_the_way(claim: Claim, pool: BackendPool, may_preempt: bool, now: float) -> list[Lease]:
    """The leases that must stop for the call to start. None if it will soon start anyway."""
    leases = [lease for each in claim.runners for lease in each.backend.leases]
    if any(lease.is_stopping for lease in leases):
        return []
    if hedges := [lease for lease in leases if lease.is_hedge]:
        return hedges[-1:]
    wait = claim.waited + min((_wait(each, now) for each in claim.runners), default=0)
    if not may_preempt or claim.priority >= Priority.LOW or wait <= PATIENCE:
        return []
    options = filter(None, (_preemptible(each, pool, now) for each in claim.runners))
    return min(options, key=lambda leases: sum(_loss(each, now) for each in leases), default=[])


def stragglers(
    pool: BackendPool, queues: Mapping[str, ModelQueue], strategy: Strategy, now: float
) -> Iterator[tuple[Lease, Runner]]:
    """Each with the runner that would finish it much sooner."""
    spare = {e for e in pool.backends.values() if not e.load_elsewhere and _has_a_free_slot(e)}
    running = [e for e in pool.leases() if now - e.granted > _LEAST_GAIN] if spare else ()
    for lease in sorted(running, key=lambda each: each.granted):
        demand, slow = lease.demand, lease.runner
        if not slow or lease.was_hedged or lease.is_stopping or slow.model in queues:
            continue
        is_waiting = lease.queued_upstream and not lease.first_byte_at
        if demand.streams and not (strategy.moves_streams or is_waiting):
            continue
        idle = (e for e in _others(lease, pool, now) if e.backend in spare and _is_idle(e, lease))
        fast = min(idle, key=lambda each: forecast.run_time(each, demand, 0, now), default=None)
        if fast and _is_much_sooner(lease, slow, fast, now) and can_stop(lease, pool, now):
            spare.remove(fast.backend)
            yield lease, fast


def rescues(pool: BackendPool, now: float) -> Iterator[tuple[Lease, Runner]]:
    """Silent streams, each with a runner, even a busy one, that would begin it sooner."""
    for lease in [each for each in pool.leases() if each.demand.streams and not each.first_byte_at]:
        slow, wanted = lease.runner, lease.demand.constraints
        if not slow or lease.was_hedged or lease.is_stopping or wanted.tried or wanted.moving_to:
            continue
        if (here := _time_to_begin(lease, slow, now)) < _WORTH_RESCUING:
            continue
        there = {
            each: _MUCH_SOONER * _time_to_begin_on(each, lease.demand, now) + _WORTH_RESCUING
            for each in _others(lease, pool, now)
            if each.speed.per_character.value or slow.is_on_cpu
        }
        if there and min(there.values()) < here and can_stop(lease, pool, now):
            yield lease, min(there, key=there.__getitem__)


def evacuations(pool: BackendPool, now: float) -> Iterator[Lease]:
    """What was running when its backend was paused, and another backend can take over."""
    for backend in [each for each in pool.backends.values() if each.is_paused]:
        for lease in [e for e in backend.leases if e.runner and e.granted <= backend.out_since]:
            if lease.runner not in _successors(lease, pool, now) and can_stop(lease, pool, now):
                yield lease


def can_stop(lease: Lease, pool: BackendPool, now: float) -> bool:
    """An answer that has begun needs its build, which a change to the model would take away."""
    if not (lease.runner and lease.owner and _successors(lease, pool, now)):
        return False
    is_changing = any(e.model in e.backend.changes for e in pool.holders[lease.runner.model])
    may_lose_build = is_changing or lease.build != lease.runner.build
    needs_build = lease.first_byte_at or lease.demand.constraints.build
    return not (needs_build and may_lose_build) and lease.owner.can_stop(lease)


def has_paused_streams(model: str, pool: BackendPool, queues: Mapping[str, ModelQueue]) -> bool:
    """Whether Corral has stopped a stream that needs one build, and it has yet to go on."""
    leases = [lease for each in pool.holders.get(model, ()) for lease in each.leases]
    waiting = [each.demand.constraints for each in leases if not each.first_byte_at]
    waiting += [wanted for wanted, _ in queues.get(model, ModelQueue()).lanes]
    return any(e.is_stopping for e in leases) or any(e.build and e.preempted_on for e in waiting)


def _wait(runner: Runner, now: float) -> float:
    rivals = (lease for each in swaps.rivals(runner) for lease in each.leases)
    left = (forecast.time_left(lease, now) for lease in rivals)
    return max(left, default=forecast.time_to_a_slot(runner, now))


def _preemptible(runner: Runner, pool: BackendPool, now: float) -> list[Lease]:
    def can_give_way(lease: Lease) -> bool:
        is_low = lease.demand.priority is Priority.LOW and not lease.has_aged
        return is_low and lease.demand.may_be_preempted and can_stop(lease, pool, now)

    if rivals := [lease for each in swaps.rivals(runner) for lease in each.leases]:
        return rivals if all(map(can_give_way, rivals)) else []
    running = [each for each in runner.leases if not each.queued_upstream and can_give_way(each)]
    # Low work that was sent ahead would take the freed slot inside the server.
    ahead = [e for e in runner.leases if e.queued_upstream and e.demand.priority is Priority.LOW]
    if runner.has_room or not running or not all(map(can_give_way, ahead)):
        return []
    return [*ahead, min(running, key=lambda lease: _loss(lease, now))]


def _successors(lease: Lease, pool: BackendPool, now: float, same: bool = False) -> list[Runner]:
    """Where it could go on, or start again, if it were stopped. `same` asks for its own build."""
    build = lease.build if same or lease.first_byte_at else lease.demand.constraints.build
    wanted = lease.demand.constraints._replace(preempted_on=lease.backend.name, build=build)
    return pool.candidates(wanted, now)


def _others(lease: Lease, pool: BackendPool, now: float) -> Iterator[Runner]:
    """Those that may relieve it. A hedge must give the same answer."""
    return (
        each
        for each in _successors(lease, pool, now, same=not lease.demand.streams)
        if each is not lease.runner
        and each.backend.health.slow_start_limit is None
        and each.backend.settings.tier <= lease.backend.settings.tier
        and not each.is_penalized(lease.demand.constraints.options, now)
    )


def _loss(lease: Lease, now: float) -> float:
    """A stream goes on from its text, and loses only the reading of its prompt."""
    until = lease.first_byte_at if lease.chunks_received else now
    return 0 if lease.queued_upstream else until - lease.started


def _has_a_free_slot(backend: Backend) -> bool:
    return all(lease.runner and lease.runner.has_room for lease in backend.leases)


def _time_to_begin(lease: Lease, runner: Runner, now: float) -> float:
    """A load counts only once it is long overdue, since hanging up abandons it."""
    reading = forecast.reading_time(runner, lease.demand, lease.cached_size, now)
    if lease.queued_upstream:
        return reading + forecast.time_to_a_slot(runner, now) - forecast.time_left(lease, now)
    if lease.is_cold and runner.model not in runner.backend.loaded:
        return reading + max(now - lease.started - _LOADS_OVERDUE * forecast.load_time(runner), 0)
    elapsed = now - lease.started - (forecast.load_time(runner) if lease.is_cold else 0)
    return abs(reading - max(elapsed, 0))  # one that is overdue may well take as long again


def _time_to_begin_on(runner: Runner, demand: Demand, now: float) -> float:
    case = Case(demand, now)
    ready_in = _wait(runner, now) + (0 if case.is_warm(runner) else forecast.load_time(runner))
    return ready_in + forecast.reading_time(runner, demand, case.cached_size(runner), now)


def _is_idle(runner: Runner, lease: Lease) -> bool:
    """Whether it would start at once, at a known speed, and slow no other model."""
    return (
        runner.speed.is_known(lease.demand.generates)
        and runner.has_room
        and len(runner.backend.leases) == len(runner.leases)
        and runner.is_loaded_for(lease.demand.constraints.options)
    )


def _is_much_sooner(lease: Lease, slow: Runner, fast: Runner, now: float) -> bool:
    demand, elapsed = lease.demand, now - lease.started
    there = forecast.run_time(fast, demand, fast.caches.cached_size(demand.prompt), now)
    if lease.chunks_received > 2:  # a stream shows its own speed, and would not start again
        per_token = (now - lease.first_byte_at) / (lease.chunks_received - 1)
        if len(slow.leases) > 1:  # others may have held it up for a moment
            per_token = min(per_token, slow.speed.per_token.value or per_token)
        usual, received = forecast.answer_tokens(fast, demand), lease.chunks_received
        tokens = max(usual - received, received / 4)
        here = tokens * per_token
        there += (
            (tokens - usual) * fast.speed.per_token.value * context_slowness(demand.prompt.size)
        )
    elif not slow.speed.is_known(demand.generates):
        late = elapsed - (forecast.load_time(slow) if lease.is_cold else 0)
        may_leave = lease.queued_upstream or not demand.streams  # or it would never be measured
        return may_leave and late > max(1.25 * there, _WAIT_FOR_UNKNOWN)
    elif lease.queued_upstream:
        here = forecast.time_to_a_slot(slow, now)
    else:
        expected = forecast.run_time(slow, demand, lease.cached_size, now)
        # An answer that has outrun its forecast is a long one, on any machine.
        total = max(expected, 1.5 * elapsed)
        here, there = total - elapsed, there * total / (expected or total)
    return here > _MUCH_SOONER * there + _LEAST_GAIN
