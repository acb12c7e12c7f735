"""Decides whose fault a call's failures were.

An error does not say whether the backend or the request caused it. What happens next does: if
the same call then succeeds elsewhere, it was the backend. So no request can eject a backend by
being bad, and a backend that fails good requests cannot hide.
"""

from time import monotonic
from typing import NamedTuple

from app.fleet.monitor import Monitor
from app.ollama.faults import Fault
from app.relay.outcomes import Failure
from app.scheduling.pool import BackendPool
from app.scheduling.runner import Lease, Runner
from app.telemetry.logs import log
from app.upstream.errors import Unreachable

_UNCERTAIN = (Fault.CRASH, Fault.UNEXPLAINED, Fault.BROKEN)


class _Charge(NamedTuple):
    lease: Lease
    runner: Runner
    failure: Failure


class FailureAttribution:
    """The failures of one call."""

    __slots__ = ("_charges", "_monitor")

    def __init__(self, monitor: Monitor):
        self._monitor = monitor
        self._charges: list[_Charge] = []

    def note(self, lease: Lease, failure: Failure) -> None:
        """Call before the lease is released, so that its slot is not refilled blindly."""
        backend, runner = lease.backend, lease.runner
        if isinstance(failure.__cause__, Unreachable):
            if backend.health.mark_down(failure.cause):
                log.warning("backend %s is down: it %s", backend.name, failure.cause)
        elif failure.fault in (Fault.UNREACHABLE, Fault.BROKEN, Fault.MISSING):
            self._monitor.probe_now(backend)
        if runner and failure.fault is Fault.LOAD:
            runner.avoid(lease.demand.constraints.options, monotonic())
        elif runner and failure.fault in (Fault.BUSY, Fault.MISSING):
            runner.cool_down(monotonic())
        elif runner and failure.fault in _UNCERTAIN:
            runner.pending_failures += 1
            self._charges.append(_Charge(lease, runner, failure))

    def close(self, succeeded_on: Lease | None) -> None:
        if not self._charges:
            return
        accused = {charge.lease.backend for charge in self._charges}
        for charge in self._charges:
            charge.runner.pending_failures -= 1
        # One call is one piece of evidence, however often it was tried on the same backend.
        for lease, runner, failure in {each.lease.backend: each for each in self._charges}.values():
            if succeeded_on:
                is_guilty = succeeded_on.backend is not lease.backend
            else:  # with no second opinion, only a broken connection speaks for itself
                is_guilty = failure.fault is Fault.BROKEN and len(accused) == 1
            if is_guilty and failure.fault is Fault.CRASH:
                runner.avoid(lease.demand.constraints.options, monotonic())
            elif is_guilty:
                _strike(lease, failure.cause)


def blame_silence(lease: Lease, pool: BackendPool) -> None:
    """A backend that never began an answer is at fault only if others were giving theirs."""
    others = pool.holders.get(lease.demand.constraints.model or "", ())
    is_alone = lease.runner is not None and lease.runner.last_success < lease.granted
    if is_alone and any(other.last_success > lease.granted for other in others):
        _strike(lease, "passes probes but does not answer requests")


def _strike(lease: Lease, cause: str) -> None:
    backend, now = lease.backend, monotonic()
    if backend.health.record_failure(cause, lease.granted, now):
        length = backend.health.ejected_until - now
        log.warning("backend %s is ejected for %.0fs: it %s", backend.name, length, cause)
