"""Tells frozen from slow, and ends the attempts that have waited too long."""

from dataclasses import dataclass

from app.ollama.errors import ApiError
from app.ollama.faults import Fault
from app.ollama.routes import Kind
from app.relay.attempt import Attempt
from app.relay.blame import blame_silence
from app.relay.call import ClientGone
from app.relay.outcomes import Failure
from app.relay.retries import Prospect
from app.scheduling.roster import Roster
from app.settings import Live


@dataclass(slots=True)
class _Progress:
    steps: int
    since: float
    prospects: list[Prospect]
    time_limit: float | None


class Watchdog:
    def __init__(self, roster: Roster, live: Live):
        self._roster = roster
        self._live = live
        self._watched: dict[Attempt, _Progress] = {}

    def watch(self, attempt: Attempt, prospects: list[Prospect], time_limit: float | None) -> None:
        """`prospects` are where its call could go instead."""
        self._watched[attempt] = _Progress(0, attempt.lease.granted, prospects, time_limit)

    def unwatch(self, attempt: Attempt) -> None:
        self._watched.pop(attempt, None)

    def inspect(self, now: float) -> None:
        for attempt, progress in self._watched.items():
            if attempt.steps != progress.steps:
                progress.steps = attempt.steps
                progress.since = attempt.lease.backend.last_heard = now
        for attempt, progress in list(self._watched.items()):
            if reason := self._verdict(attempt, now - progress.since, now):
                self.unwatch(attempt)
                attempt.scope.interrupt(reason)

    def _verdict(self, attempt: Attempt, quiet_for: float, now: float) -> Exception | None:
        settings, lease = self._live.settings, attempt.lease
        backend, timeouts = lease.backend, settings.timeouts
        if attempt.is_writing:
            return ClientGone() if quiet_for > timeouts.stall else None
        if (time_limit := self._watched[attempt].time_limit) and now - lease.granted > time_limit:
            return Failure(
                Fault.LATE, f"gave no whole answer within its timeout of {time_limit:g}s"
            )
        if lease.first_heard and min(quiet_for, now - lease.first_heard) > timeouts.stall:
            return Failure(Fault.BROKEN, f"sent nothing for {timeouts.stall:g}s (timeouts.stall)")
        if not lease.first_heard and quiet_for > timeouts.first_byte:
            blame_silence(lease, self._roster)
            limit = f"{timeouts.first_byte:g}s (timeouts.first_byte)"
            return ApiError(504, f"backend {backend.name} did not begin to answer within {limit}")

        is_down = not backend.health.is_reachable
        # A look-up needs no model loaded, so it is never slow for a good reason.
        is_look_up = attempt.request.route.kind is Kind.SHOW or attempt.request.unloads
        is_late = is_look_up and quiet_for > settings.health.timeout
        may_move = not lease.demand.needs.tried  # only once, in case they are all just slow
        if is_late and (is_down or (may_move and self._has_other_holder(attempt, now))):
            return Failure(Fault.FROZEN, "did not answer a look-up")
        if backend.is_frozen(now) and self._has_other_holder(attempt, now):
            return Failure(Fault.FROZEN, "stopped answering requests and probes")
        return None

    def _has_other_holder(self, attempt: Attempt, now: float) -> bool:
        return any(
            backend is not attempt.lease.backend
            for prospect in self._watched[attempt].prospects
            for backend in self._roster.able(prospect.needs, now)
        )
