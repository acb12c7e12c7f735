"""Tells frozen from slow, and ends the attempts that have waited too long.

A timer for each token would be costly. So an attempt counts its reads, and this compares them.
"""

from collections.abc import Sequence
from math import inf

from app.fleet.power.policy import may_be_woken
from app.protocol.errors import ApiError
from app.protocol.faults import Fault
from app.relay.call import ClientGone
from app.relay.outcomes import Failure, Why, Yielded
from app.relay.retries import TargetState
from app.runtime.cancel_scope import CancelScope
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Lease
from app.settings import SettingsRef
from app.telemetry.logs import log


class Activity:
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
        self._watched: dict[Activity, None] = {}

    def watch(self, activity: Activity) -> None:
        self._watched[activity] = None

    def unwatch(self, activity: Activity) -> None:
        self._watched.pop(activity, None)

    def inspect(self, now: float, held_up_for: float = 0) -> None:
        """While Corral itself was held up, it could not have heard from anyone."""
        for activity in self._watched:
            activity.moved_at += held_up_for
            if activity.steps != activity.steps_seen:
                activity.steps_seen, activity.moved_at = activity.steps, now
                self._scheduler.health.responded(activity.lease.backend, now)
        for activity in list(self._watched):
            if activity.moved_at == now and activity.time_limit is None:
                continue  # it has just moved, as nearly all have
            if reason := self._reason_to_end(activity, now):
                self.unwatch(activity)
                activity.scope.interrupt(reason)

    def _reason_to_end(self, activity: Activity, now: float) -> Exception | None:
        settings, lease = self._settings.current, activity.lease
        backend, timeouts, quiet_for = lease.backend, settings.timeouts, now - activity.moved_at
        if activity.is_writing:
            return ClientGone() if quiet_for > timeouts.stall else None
        is_overdue = (
            lease.queued_upstream and not lease.first_byte_at and now > activity.fallback_due
        )
        if is_overdue and self._any_has_room(activity.fallbacks, now):
            return Yielded(Why.FALLBACK_DUE)
        if (limit := activity.time_limit) and now - lease.granted > limit:
            return Failure(Fault.LATE, f"gave no whole answer within its timeout of {limit:g}s")
        silent_for = min(quiet_for, now - lease.first_byte_at) if lease.first_byte_at else 0
        may_be_silent = activity.may_go_silent and backend.health.is_reachable
        if silent_for > timeouts.stall and not may_be_silent:
            return Failure(Fault.BROKEN, f"sent nothing for {timeouts.stall:g}s (timeouts.stall)")
        waited = 0 if lease.first_byte_at else min(quiet_for, _had_a_slot_for(lease, now))
        if silent_for > max(timeouts.stall, timeouts.first_byte) or waited > timeouts.first_byte:
            if waited and self._scheduler.health.reply_never_began(lease, now):
                log_ejection(backend, now)
            what = "did not begin to answer within" if waited else "sent nothing for"
            limit_was = f"{timeouts.first_byte:g}s (timeouts.first_byte)"
            return ApiError(504, f"backend {backend.name} {what} {limit_was}")

        is_down = not backend.health.is_reachable
        is_late = activity.is_lookup and quiet_for > settings.health.timeout
        may_move = not lease.demand.constraints.tried  # only once, in case they are all just slow
        if is_late and (is_down or (may_move and self._has_other_holder(activity, now))):
            return Failure(Fault.FROZEN, "did not answer a look-up")
        is_frozen = self._scheduler.health.is_frozen(backend, now)
        if is_frozen and (self._has_other_holder(activity, now) or self._may_wake_one(activity)):
            return Failure(Fault.FROZEN, "stopped answering requests and probes")
        return None

    def _has_other_holder(self, activity: Activity, now: float) -> bool:
        return any(
            backend is not activity.lease.backend
            for target in activity.targets
            for backend in self._scheduler.pool.eligible(target.constraints, now)
        )

    def _may_wake_one(self, activity: Activity) -> bool:
        """Its own backend counts until the answer has begun: it may have gone to sleep under it."""
        lease = activity.lease
        return any(
            may_be_woken(backend) and not (backend is lease.backend and lease.first_byte_at)
            for target in activity.targets
            for backend in self._scheduler.pool.holding(target.constraints, is_available=False)
        )

    def _any_has_room(self, targets: Sequence[TargetState], now: float) -> bool:
        return any(
            not constraints.takes_slot or backend.runners[constraints.model or ""].has_room
            for constraints in (target.constraints for target in targets)
            for backend in self._scheduler.pool.eligible(constraints, now)
        )


def _had_a_slot_for(lease: Lease, now: float) -> float:
    """One that was sent ahead is waiting for those before it, which have their own time limits."""
    others = lease.runner.leases if lease.runner and lease.queued_upstream else ()
    return now - lease.started if all(each.queued_upstream for each in others) else 0


def log_ejection(backend: Backend, now: float) -> None:
    length, cause = backend.health.ejected_until - now, backend.health.reason
    log.warning("backend %s is ejected for %.0fs: it %s", backend.name, length, cause)
