"""Decides whose fault a failure was.

An error does not say whether the backend or the request caused it. What happens next does: if
the same call then succeeds elsewhere, it was the backend. So no request can eject a backend by
being bad, and a backend that fails good requests cannot hide.
"""

from collections.abc import Callable
from typing import NamedTuple

from app.protocol.faults import Fault
from app.protocol.requests import LoadOptions
from app.protocol.servers import ServerInfo
from app.scheduling.health.state import FAILURES_TO_EJECT
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend, Lease, Runner
from app.settings.schema import HealthSettings

_UNCERTAIN = (Fault.CRASH, Fault.UNEXPLAINED, Fault.BROKEN, Fault.GARBAGE)
_LATE_VERDICT = 30.0
"""A call that ends this long after its failure is no evidence if the runner has since worked."""
_LEAST_PATIENCE = 0.25
"""A caller who gives up sooner says nothing about the backend."""


class Timings(NamedTuple):
    """Seconds that no user needs to set."""

    frozen_after: float = 10
    """A backend that is down, and has sent nothing for this long, is frozen."""
    cool_down: float = 1
    """How long a runner is avoided after it has refused a request."""


class PendingFailure(NamedTuple):
    """A failure that is not yet known to be the backend's fault."""

    lease: Lease
    runner: Runner
    fault: Fault
    cause: str
    at: float


class Health:
    """Methods that may change a backend's state return whether they did, for the caller's log."""

    def __init__(self, pool: BackendPool, wake: Callable[[float], None], timings: Timings):
        self._pool = pool
        self._wake = wake
        self.timings = timings
        self.on_suspect: Callable[[Runner, bool], None] = lambda runner, generates: None
        """Sends it a test request, and then calls `suspect_tested`."""

    def is_frozen(self, backend: Backend, now: float) -> bool:
        """Failing probes is not enough: an overloaded machine does that, and still answers."""
        silent_for = now - backend.last_response_at
        return not backend.health.is_reachable and silent_for > self.timings.frozen_after

    def responded(self, backend: Backend, now: float) -> None:
        backend.last_response_at = now

    def server_described(self, backend: Backend, server: ServerInfo, now: float) -> None:
        # One that only failed probes under load still has its streams. A restart ends them.
        is_streaming = any(lease.first_byte_at for lease in backend.leases)
        has_restarted = server != backend.server or not (
            backend.health.is_reachable or is_streaming
        )
        backend.server, backend.last_response_at = server, now
        self._pool.has_other_kinds |= not server.is_ollama
        self._pool.generations.add(server.generation)
        if has_restarted:
            backend.reset()

    def probe_passed(self, backend: Backend, settings: HealthSettings, now: float) -> bool:
        if came_up := backend.health.probe_passed(settings, now):
            self._wake(now)
        return came_up

    def probe_failed(
        self, backend: Backend, settings: HealthSettings, why: str, now: float
    ) -> bool:
        for runner in backend.runners.values():  # it may be restarting, with other settings
            runner.context.is_certain = False
        if not backend.health.probe_failed(settings):
            return False
        backend.memory.clear()  # its copies of models no longer count
        return self.went_down(backend, why, now)

    def went_down(self, backend: Backend, why: str, now: float) -> bool:
        if is_news := backend.health.mark_down(why):
            backend.out_since = now
            self._wake(now)
        return is_news

    def route_was_missing(self, backend: Backend, path: str) -> None:
        """Remembered until it restarts."""
        backend.missing_routes.add(path)
        self._pool.missing_routes.add(path)

    def attempt_failed(
        self, lease: Lease, fault: Fault, cause: str, now: float
    ) -> list[PendingFailure]:
        """Call before the release, so that the slot is not refilled blindly. Then `call_ended`."""
        if (runner := lease.runner) and fault is Fault.BROKEN:
            runner.context.is_certain = False
        if runner and fault is Fault.LOAD:
            runner.penalties.avoid(options := lease.demand.constraints.options, now)
            if not any(options):  # one client's huge context says nothing about the backend
                runner.penalties.load_failure = cause
        elif runner and fault in (Fault.BUSY, Fault.MISSING):
            runner.penalties.cool_down(until=now + self.timings.cool_down)
        elif runner and fault in _UNCERTAIN:
            runner.penalties.pending_failures += 1
            runner.penalties.gave_garbage |= fault is Fault.GARBAGE
            return [PendingFailure(lease, runner, fault, cause, now)]
        return []

    def call_ended(
        self, failures: list[PendingFailure], winner: Lease | None, now: float
    ) -> list[Backend]:
        """`winner` is the lease on which it succeeded. Returns the backends that this ejects."""
        for failure in failures:
            failure.runner.penalties.pending_failures -= 1
        # One call is one piece of evidence, however often it was tried on the same backend.
        latest = {failure.lease.backend: failure for failure in failures}
        ejected = []
        for backend, (lease, runner, fault, cause, at) in latest.items():
            # With no second opinion, only a broken connection speaks for itself.
            speaks_for_itself = fault is Fault.BROKEN and len(latest) == 1
            if not (winner.backend is not backend if winner else speaks_for_itself):
                continue
            if now > at + _LATE_VERDICT and runner.penalties.last_success > at:
                continue
            runner.penalties.strikes += 1
            if fault is Fault.BROKEN or (fault is not Fault.CRASH and _is_sick_as_a_whole(backend)):
                if backend.health.record_failure(cause, lease.granted, now):
                    ejected.append(backend)
            elif fault is Fault.CRASH or runner.penalties.strikes >= FAILURES_TO_EJECT:
                runner.penalties.avoid(lease.demand.constraints.options, now)
        self._wake(now)
        return ejected

    def reply_never_began(self, lease: Lease, now: float) -> bool:
        """It is the backend's fault only if others were giving their answers."""
        is_alone = lease.runner is not None and lease.runner.penalties.last_success < lease.granted
        cause = "passes probes but does not answer requests"
        is_blamed = is_alone and self._others_answered(lease, since=lease.granted)
        return is_blamed and lease.backend.health.record_failure(cause, lease.granted, now)

    def caller_gave_up(self, lease: Lease, now: float) -> None:
        """A long answer looks just like a hung runner, so this only raises a suspicion."""
        if lease.first_byte_at or lease.queued_upstream or now - lease.granted < _LEAST_PATIENCE:
            return
        if (runner := lease.runner) and not lease.demand.constraints.backend:
            record = runner.penalties
            is_repeated = record.went_unanswered(lease.granted) and not record.is_suspect
            if is_repeated and self._others_answered(lease, record.unanswered_since):
                record.is_suspect = True
                self.on_suspect(runner, lease.demand.generates)

    def suspect_tested(self, runner: Runner, is_hung: bool, now: float) -> None:
        if is_hung:
            runner.penalties.is_hung, runner.penalties.is_suspect = True, False
            runner.penalties.avoid(LoadOptions(), now)
        else:
            runner.penalties.answered()
        self._wake(now)

    def _others_answered(self, lease: Lease, since: float) -> bool:
        peers = self._pool.holders.get(lease.demand.constraints.model or "", ())
        return any(each.penalties.last_success > since for each in peers)


def _is_sick_as_a_whole(backend: Backend) -> bool:
    """None of its models is known to work, and it is not just one of several that fails."""
    models = [runner.penalties for runner in backend.runners.values()]
    if any(each.last_success > 0 and not each.strikes for each in models):
        return False
    return sum(bool(each.strikes) for each in models) >= min(len(models), 2)
