"""Tells frozen from slow, and ends the attempts that have waited too long."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from app.errors import ApiError
from app.ollama.faults import Fault
from app.ollama.routes import Kind
from app.relay.attempt import Attempt
from app.relay.blame import blame_silence
from app.relay.call import ClientGone
from app.relay.outcomes import Failure, FallbackDue
from app.relay.retries import TargetState
from app.scheduling.pool import BackendPool
from app.settings import SettingsRef


@dataclass(slots=True)
class _Progress:
    steps: int
    since: float
    targets: list[TargetState]
    time_limit: float | None
    fallbacks: Sequence[TargetState] = ()
    fallback_due: float = inf


class Watchdog:
    def __init__(self, pool: BackendPool, settings: SettingsRef):
        self._pool = pool
        self._settings = settings
        self._watched: dict[Attempt, _Progress] = {}

    def watch(self, attempt: Attempt, targets: list[TargetState], time_limit: float | None) -> None:
        """`targets` are where its call could go instead."""
        self._watched[attempt] = _Progress(0, attempt.lease.granted, targets, time_limit)

    def give_way(self, attempt: Attempt, fallbacks: Sequence[TargetState], due: float) -> None:
        """From `due` on, ends it if it still waits inside Ollama while a fallback has room."""
        progress = self._watched[attempt]
        progress.fallbacks, progress.fallback_due = fallbacks, due

    def unwatch(self, attempt: Attempt) -> None:
        self._watched.pop(attempt, None)

    def inspect(self, now: float) -> None:
        for attempt, progress in self._watched.items():
            if attempt.steps != progress.steps:
                progress.steps = attempt.steps
                progress.since = attempt.lease.backend.last_response_at = now
        for attempt, progress in list(self._watched.items()):
            if progress.since == now and progress.time_limit is None:
                continue  # it has just moved, as nearly all have
            if reason := self._verdict(attempt, progress, now):
                self.unwatch(attempt)
                attempt.scope.interrupt(reason)

    def _verdict(self, attempt: Attempt, progress: _Progress, now: float) -> Exception | None:
        settings, lease = self._settings.current, attempt.lease
        backend, timeouts, quiet_for = lease.backend, settings.timeouts, now - progress.since
        if attempt.is_writing:
            return ClientGone() if quiet_for > timeouts.stall else None
        is_overdue = lease.is_ahead and not lease.first_byte_at and now > progress.fallback_due
        if is_overdue and self._any_has_room(progress.fallbacks, now):
            return FallbackDue()
        if (time_limit := progress.time_limit) and now - lease.granted > time_limit:
            return Failure(
                Fault.LATE, f"gave no whole answer within its timeout of {time_limit:g}s"
            )
        if lease.first_byte_at and min(quiet_for, now - lease.first_byte_at) > timeouts.stall:
            return Failure(Fault.BROKEN, f"sent nothing for {timeouts.stall:g}s (timeouts.stall)")
        if not lease.first_byte_at and quiet_for > timeouts.first_byte:
            blame_silence(lease, self._pool)
            limit = f"{timeouts.first_byte:g}s (timeouts.first_byte)"
            return ApiError(504, f"backend {backend.name} did not begin to answer within {limit}")

        is_down = not backend.health.is_reachable
        # A look-up needs no model loaded, so it is never slow for a good reason.
        is_look_up = attempt.request.route.kind is Kind.SHOW or attempt.request.unloads
        is_late = is_look_up and quiet_for > settings.health.timeout
        may_move = not lease.demand.constraints.tried  # only once, in case they are all just slow
        if is_late and (is_down or (may_move and self._has_other_holder(attempt, now))):
            return Failure(Fault.FROZEN, "did not answer a look-up")
        if backend.is_frozen(now) and self._has_other_holder(attempt, now):
            return Failure(Fault.FROZEN, "stopped answering requests and probes")
        return None

    def _has_other_holder(self, attempt: Attempt, now: float) -> bool:
        return any(
            backend is not attempt.lease.backend
            for target in self._watched[attempt].targets
            for backend in self._pool.eligible(target.constraints, now)
        )

    def _any_has_room(self, targets: Sequence[TargetState], now: float) -> bool:
        return any(
            not target.constraints.takes_slot
            or backend.runners[target.constraints.model or ""].has_room
            for target in targets
            for backend in self._pool.eligible(target.constraints, now)
        )
