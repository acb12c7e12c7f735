"""Tells frozen from slow, and ends the attempts that have waited too long."""

from collections.abc import Sequence
from math import inf

from app.errors import ApiError
from app.ollama.faults import Fault
from app.relay.call import ClientGone
from app.relay.cancel_scope import CancelScope
from app.relay.outcomes import Failure, FallbackDue
from app.relay.retries import TargetState
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Lease
from app.settings import SettingsRef
from app.telemetry.logs import log


class Progress:
    """What the watchdog knows of one attempt. It needs no timer, however many tokens pass."""

    def __init__(
        self,
        lease: Lease,
        is_lookup: bool,
        targets: Sequence[TargetState],
        time_limit: float | None = None,
    ):
        self.lease = lease
        self.is_lookup = is_lookup
        """It needs no model loaded, so it is never slow for a good reason."""
        self.targets = targets
        """Where its call could go instead."""
        self.time_limit = time_limit
        self.may_go_silent = False
        """Ollama sends nothing while a model writes a tool call, which can take many minutes."""
        self.fallbacks: Sequence[TargetState] = ()
        self.fallback_due = inf
        """From then on it is ended if it still waits inside Ollama while a fallback has room."""
        self.scope = CancelScope()
        self.steps = 0
        """The attempt adds one at each read and write."""
        self.is_writing = False
        self.steps_seen = 0
        self.moved_at = lease.granted


class Watchdog:
    def __init__(self, scheduler: Scheduler, settings: SettingsRef):
        self._scheduler = scheduler
        self._settings = settings
        self._watched: dict[Progress, None] = {}

    def watch(self, progress: Progress) -> None:
        self._watched[progress] = None

    def unwatch(self, progress: Progress) -> None:
        self._watched.pop(progress, None)

    def inspect(self, now: float) -> None:
        for progress in self._watched:
            if progress.steps != progress.steps_seen:
                progress.steps_seen, progress.moved_at = progress.steps, now
                self._scheduler.backend_responded(progress.lease.backend, now)
        for progress in list(self._watched):
            if progress.moved_at == now and progress.time_limit is None:
                continue  # it has just moved, as nearly all have
            if reason := self._reason_to_end(progress, now):
                self.unwatch(progress)
                progress.scope.interrupt(reason)

    def _reason_to_end(self, progress: Progress, now: float) -> Exception | None:
        settings, lease = self._settings.current, progress.lease
        backend, timeouts, quiet_for = lease.backend, settings.timeouts, now - progress.moved_at
        if progress.is_writing:
            return ClientGone() if quiet_for > timeouts.stall else None
        is_overdue = lease.is_ahead and not lease.first_byte_at and now > progress.fallback_due
        if is_overdue and self._any_has_room(progress.fallbacks, now):
            return FallbackDue()
        if (limit := progress.time_limit) and now - lease.granted > limit:
            return Failure(Fault.LATE, f"gave no whole answer within its timeout of {limit:g}s")
        silent_for = min(quiet_for, now - lease.first_byte_at) if lease.first_byte_at else 0
        may_be_silent = progress.may_go_silent and backend.health.is_reachable
        if silent_for > timeouts.stall and not may_be_silent:
            return Failure(Fault.BROKEN, f"sent nothing for {timeouts.stall:g}s (timeouts.stall)")
        if silent_for > max(timeouts.stall, timeouts.first_byte):
            within = f"{timeouts.first_byte:g}s (timeouts.first_byte)"
            return ApiError(504, f"backend {backend.name} sent nothing for {within}")
        if not lease.first_byte_at and quiet_for > timeouts.first_byte:
            if self._scheduler.reply_never_began(lease, now):
                log_ejection(backend, now)
            within = f"{timeouts.first_byte:g}s (timeouts.first_byte)"
            return ApiError(504, f"backend {backend.name} did not begin to answer within {within}")

        is_down = not backend.health.is_reachable
        is_late = progress.is_lookup and quiet_for > settings.health.timeout
        may_move = not lease.demand.constraints.tried  # only once, in case they are all just slow
        if is_late and (is_down or (may_move and self._has_other_holder(progress, now))):
            return Failure(Fault.FROZEN, "did not answer a look-up")
        if self._scheduler.is_frozen(backend, now) and self._has_other_holder(progress, now):
            return Failure(Fault.FROZEN, "stopped answering requests and probes")
        return None

    def _has_other_holder(self, progress: Progress, now: float) -> bool:
        return any(
            backend is not progress.lease.backend
            for target in progress.targets
            for backend in self._scheduler.pool.eligible(target.constraints, now)
        )

    def _any_has_room(self, targets: Sequence[TargetState], now: float) -> bool:
        return any(
            not constraints.takes_slot or backend.runners[constraints.model or ""].has_room
            for constraints in (target.constraints for target in targets)
            for backend in self._scheduler.pool.eligible(constraints, now)
        )


def log_ejection(backend: Backend, now: float) -> None:
    length, cause = backend.health.ejected_until - now, backend.health.reason
    log.warning("backend %s is ejected for %.0fs: it %s", backend.name, length, cause)
