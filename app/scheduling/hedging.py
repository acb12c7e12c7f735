"""Finds a running request that a backend with a free slot would finish much sooner."""

from collections.abc import Collection, Iterator

from app.scheduling import forecast
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend, Lease, Runner

_MUCH_SOONER = 2
_LEAST_GAIN = 0.2
_WAIT_FOR_UNKNOWN = 1.0
"""A backend of unknown speed gets at least this long before it is thought slow."""


class HedgeBudget:
    """Lets copies add a fifth to the requests that are answered."""

    _PER_ANSWER, _MOST = 0.2, 10.0

    def __init__(self) -> None:
        self._balance = self._MOST

    def earn(self) -> None:
        self._balance = min(self._balance + self._PER_ANSWER, self._MOST)

    def spend(self) -> bool:
        if has_enough := self._balance >= 1:
            self._balance -= 1
        return has_enough


def stragglers(
    pool: BackendPool, waiting: Collection[str], moves_streams: bool, now: float
) -> Iterator[tuple[Lease, Runner]]:
    """Each with the runner that should take it on. `waiting` are the models that have a queue."""
    backends = pool.backends.values()
    spare = [each for each in backends if not each.load_elsewhere and _has_a_free_slot(each)]
    leases = (lease for each in backends for lease in each.leases) if spare else ()
    running = [lease for lease in leases if now - lease.granted > _LEAST_GAIN]
    for lease in sorted(running, key=lambda each: each.granted):
        demand, slow = lease.demand, lease.runner
        if not slow or lease.is_copy or lease.has_been_hurried or lease.is_leaving:
            continue
        if slow.model in waiting or demand.constraints.backend:
            continue
        if demand.streams and not moves_streams and (lease.first_byte_at or not lease.is_ahead):
            continue
        helpers = [
            each
            for backend in spare
            if (each := backend.runners.get(slow.model)) and _can_help(each, lease, now)
        ]
        fast = min(helpers, key=lambda each: forecast.run_time(each, demand, 0), default=None)
        if fast is None or not _is_much_sooner(lease, slow, fast, now):
            continue
        if lease.holder and lease.holder.can_stop():
            spare.remove(fast.backend)
            yield lease, fast


def _has_a_free_slot(backend: Backend) -> bool:
    return all(lease.runner and lease.runner.has_room for lease in backend.leases)


def _can_help(runner: Runner, lease: Lease, now: float) -> bool:
    constraints, backend = lease.demand.constraints, runner.backend
    needs_same_weights = constraints.digest or lease.chunks_received or not lease.demand.generates
    return (
        runner.speed.is_known(lease.demand.generates)
        and runner.has_room
        and len(backend.leases) == len(runner.leases)  # a copy must not compete with another model
        and backend is not lease.backend
        and backend.health.slow_start_limit is None
        and runner.is_loaded_for(constraints.options)
        and BackendPool.is_eligible(backend, constraints)
        and backend.name not in constraints.tried
        and backend.settings.tier <= lease.backend.settings.tier
        and not runner.is_penalized(constraints.options, now)
        and not (
            needs_same_weights and lease.runner and runner.info.digest != lease.runner.info.digest
        )
    )


def _is_much_sooner(lease: Lease, slow: Runner, fast: Runner, now: float) -> bool:
    demand, elapsed = lease.demand, now - lease.started
    there = forecast.run_time(fast, demand, fast.caches.cached_size(demand.prompt))
    if lease.chunks_received > 2:  # a stream shows its own speed, and would not start again
        per_token = (now - lease.first_byte_at) / (lease.chunks_received - 1)
        usual, received = forecast.answer_tokens(fast, demand), lease.chunks_received
        tokens = max(usual - received, received / 4)
        here = tokens * per_token
        there += (tokens - usual) * fast.speed.per_token.value
    elif not slow.speed.is_known(demand.generates):
        late = elapsed - (forecast.load_time(slow) if lease.is_cold else 0)
        return late > max(1.25 * there, _WAIT_FOR_UNKNOWN)
    elif lease.is_ahead:
        here = forecast.time_to_a_slot(slow, now)
    else:
        expected = forecast.run_time(slow, demand, lease.cached_size)
        # An answer that has outrun its forecast is a long one, on any machine.
        total = max(expected, 1.5 * elapsed)
        here, there = total - elapsed, there * total / (expected or total)
    return here > _MUCH_SOONER * there + _LEAST_GAIN
