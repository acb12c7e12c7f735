"""Tells whether `fastest` would clearly have done better than the default."""

from collections.abc import Sequence
from math import exp

from app.scheduling.policy.seconds import Case, seconds
from app.scheduling.state import Runner

_WINDOW = 1800.0
"""Seconds over which it averages."""
_LEAST_CALLS, _LEAST_SPAN = 100, 600.0
"""Less traffic than this, in calls or in seconds, proves nothing."""
_WORTH_FORECASTING = 0.2
"""Seconds in a slot. For shorter answers the forecast would be a noticeable part of the cost."""
_CLEAR, _STILL_CLEAR = 0.15, 0.13
"""The mean share of a call's time that is lost. The second keeps the advice from flickering."""


def share_lost(runners: Sequence[Runner], case: Case, chosen: Runner) -> float | None:
    """Of the call's seconds on the chosen runner, beside the best. None if it does not count."""
    if len(runners) < 2 or chosen.fleet_speed.slot_time.value < _WORTH_FORECASTING:
        return None
    if case.is_queued:  # a backlog needs the slow machines too
        return 0
    known = [chosen, *(each for each in runners if each.speed.measured_at)]
    totals = [each.total for each in seconds(known, case)]
    return 1 - min(totals) / totals[0] if totals[0] else None


class StrategyAdvisor:
    def __init__(self) -> None:
        self._lost = self._calls = self._updated = self._first = 0.0
        self._is_clear = False

    def note(self, lost: float, now: float) -> None:
        """Once it is answered, since a call that was rescued lost little."""
        kept, self._updated = exp((self._updated - now) / _WINDOW), now
        self._first = self._first if self._calls * kept >= 1 else now
        self._lost, self._calls = self._lost * kept + lost, self._calls * kept + 1
        self._is_clear = self._lost > self._calls * (_STILL_CLEAR if self._is_clear else _CLEAR)

    def is_clear(self, now: float) -> bool:
        has_seen_enough = self._calls * exp((self._updated - now) / _WINDOW) > _LEAST_CALLS
        return self._is_clear and has_seen_enough and self._updated > self._first + _LEAST_SPAN
