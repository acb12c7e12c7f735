"""Estimates how much sooner `fastest` would have answered the traffic that the default served."""

from collections.abc import Sequence

from app.scheduling.policy.costs import Case, finish_times
from app.scheduling.state import Runner

_HALF_LIFE = 600.0
_WORTH_FORECASTING = 0.2
"""Seconds in a slot. For shorter answers the forecast would be a noticeable part of the cost."""
_CLEAR_SECONDS, _CLEAR_SHARE = 10.0, 0.3
_STILL_CLEAR_SHARE = 0.2
"""Lower, so that the advice does not come and go."""


class StrategyAdvisor:
    def __init__(self) -> None:
        self._lost = self._total = self._updated = 0.0
        self._is_large_share = False

    def note(self, runners: Sequence[Runner], case: Case, chosen: Runner) -> None:
        if len(runners) > 1 and chosen.fleet_speed.slot_time.value > _WORTH_FORECASTING:
            finishes = finish_times(runners, case)
            if chosen in finishes:
                self._decay(case.now)
                self._lost += finishes[chosen] - min(finishes.values())
                self._total += finishes[chosen]
                share = _STILL_CLEAR_SHARE if self._is_large_share else _CLEAR_SHARE
                self._is_large_share = self._lost > share * self._total

    def if_clear(self, now: float) -> tuple[float, float] | None:
        """The seconds lost lately, and their share of all the time that answers took."""
        lost = self._lost * 0.5 ** ((now - self._updated) / _HALF_LIFE)
        is_clear = lost > _CLEAR_SECONDS and self._is_large_share
        return (lost, self._lost / self._total) if is_clear else None

    def _decay(self, now: float) -> None:
        factor, self._updated = 0.5 ** ((now - self._updated) / _HALF_LIFE), now
        self._lost, self._total = self._lost * factor, self._total * factor
