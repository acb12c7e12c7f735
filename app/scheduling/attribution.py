"""Decides whose fault a call's failures were.

An error does not say whether the backend or the request caused it. What happens next does: if
the same call then succeeds elsewhere, it was the backend. So no request can eject a backend by
being bad, and a backend that fails good requests cannot hide.
"""

from typing import NamedTuple

from app.ollama.faults import Fault
from app.scheduling.health import FAILURES_TO_EJECT
from app.scheduling.state import Backend, Lease, Runner

UNCERTAIN = (Fault.CRASH, Fault.UNEXPLAINED, Fault.BROKEN, Fault.GARBAGE)


class PendingFailure(NamedTuple):
    """A failure that is not yet known to be the backend's fault."""

    lease: Lease
    runner: Runner
    fault: Fault
    cause: str


def attribute(failures: list[PendingFailure], winner: Lease | None, now: float) -> list[Backend]:
    """Settles one call's failures, given where it succeeded. Returns the backends now ejected."""
    for failure in failures:
        failure.runner.penalties.pending_failures -= 1
    # One call is one piece of evidence, however often it was tried on the same backend.
    latest = {failure.lease.backend: failure for failure in failures}
    ejected = []
    for backend, (lease, runner, fault, cause) in latest.items():
        # With no second opinion, only a broken connection speaks for itself.
        speaks_for_itself = fault is Fault.BROKEN and len(latest) == 1
        if not (winner.backend is not backend if winner else speaks_for_itself):
            continue
        runner.penalties.strikes += 1
        if fault is Fault.BROKEN or (fault is not Fault.CRASH and _is_sick_as_a_whole(backend)):
            if backend.health.record_failure(cause, lease.granted, now):
                ejected.append(backend)
        elif fault is Fault.CRASH or runner.penalties.strikes >= FAILURES_TO_EJECT:
            runner.penalties.avoid(lease.demand.constraints.options, now)
    return ejected


def _is_sick_as_a_whole(backend: Backend) -> bool:
    """None of its models is known to work, and it is not just one of several that fails."""
    models = [runner.penalties for runner in backend.runners.values()]
    if any(each.last_success > 0 and not each.strikes for each in models):
        return False
    return sum(bool(each.strikes) for each in models) >= min(len(models), 2)
