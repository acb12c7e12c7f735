"""The strategies. Each is a list of costs, of which the first that tells runners apart wins.

A cost is a pure function that scores the runners for a call. The lowest score is best.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from app.scheduling.policy.seconds import Case, Seconds, seconds
from app.scheduling.state import Runner

Cost = Callable[[Sequence[Runner], Case], Sequence[Any]]
_CONTENDERS = 8
"""Forecasting is the costly part on a large fleet, so only the likeliest few are compared."""


def in_flight(runners: Sequence[Runner], case: Case) -> list[float]:
    # Rounded, because 3 / 0.6 and 2 / 0.4 must tie.
    return [round((e.backend.in_flight + 1) / e.backend.settings.weight, 9) for e in runners]


def unlikely(runners: Sequence[Runner], case: Case) -> list[bool]:
    def promise(runner: Runner) -> tuple[int, bool, int, int]:
        is_warm, backend = case.is_warm(runner), runner.backend
        cached = case.cached_size(runner) if is_warm else 0
        return -cached, not is_warm, backend.in_flight, backend.last_turn

    likeliest = (
        sorted(runners, key=promise)[:_CONTENDERS] if len(runners) > _CONTENDERS else runners
    )
    return [each not in likeliest for each in runners]


def recently_used(runners: Sequence[Runner], case: Case) -> list[float]:
    return [each.backend.last_turn for each in runners]


def ahead_of_share(runners: Sequence[Runner], case: Case) -> list[float]:
    """Smooth round robin: the runner furthest behind its share is next."""
    return [-each.credit - each.backend.settings.weight for each in runners]


class Strategy(NamedTuple):
    terms: Sequence[tuple[str, Cost]]
    """Each with the `why` that it gives."""
    may_wait: bool = False
    """It scores busy runners too. If one of them wins, the call goes on waiting."""
    keeps_shares: bool = False
    """Nothing may upset the weights: no overtaking, hedges or runs of one model."""
    moves_streams: bool = False
    """Even those that have begun."""

    def pick(self, runners: Sequence[Runner], case: Case) -> tuple[Runner, str]:
        why = "share" if self.keeps_shares else "only-free"
        for name, cost in self.terms:
            if len(runners) == 1:
                break
            least = min(scores := cost(runners, case))
            best = [each for each, score in zip(runners, scores, strict=True) if score == least]
            why = _reason(best[0], scores, case) if cost is seconds and len(best) == 1 else name
            runners = best
        return runners[0], why


def _reason(winner: Runner, scores: Sequence[Seconds], case: Case) -> str:
    best, second = sorted(scores)[:2]
    why = best.advantage_over(second)
    if why == "faster" and not winner.speed.measured_at:
        return "unmeasured"
    return "worth-loading" if best.loaded and not second.loaded else why


_SOONEST: list[tuple[str, Cost]] = [
    ("turn", unlikely),
    ("fastest", seconds),
    ("turn", recently_used),
]
STRATEGIES = {
    "least-inflight": Strategy([("least-inflight", in_flight), *_SOONEST]),
    "fastest": Strategy(_SOONEST, may_wait=True, moves_streams=True),
    "weighted": Strategy([("share", ahead_of_share)], may_wait=True, keeps_shares=True),
}
