"""The strategies. Each is a list of costs, of which the first that tells runners apart wins."""

from collections.abc import Sequence
from typing import NamedTuple

from app.scheduling.policy import costs
from app.scheduling.policy.costs import Case, Cost
from app.scheduling.state import Runner


class Strategy(NamedTuple):
    terms: Sequence[tuple[str, Cost]]
    """Each with the `why` that it gives."""
    may_wait: bool = False
    """It scores busy runners too. If one of them wins, the call goes on waiting."""
    keeps_shares: bool = False
    """Nothing may upset the weights: no overtaking, hedges or runs of one model."""
    moves_streams: bool = False

    def pick(self, runners: Sequence[Runner], case: Case) -> tuple[Runner, str]:
        why = "share" if self.keeps_shares else "only-free"
        for name, cost in self.terms:
            if len(runners) == 1:
                break
            scores, why = cost(runners, case), name
            least = min(scores)
            runners = [each for each, score in zip(runners, scores, strict=True) if score == least]
        if why == "fastest" and not case.is_warm(runners[0]):
            why = "worth-loading"
        return runners[0], "cached" if why == "fastest" and case.cached_size(runners[0]) else why


STRATEGIES = {
    "least-inflight": Strategy(
        [
            ("least-inflight", costs.in_flight),
            ("faster", costs.clearly_slower),
            ("cached", costs.uncached),
            ("spares-cache", costs.overwrites_costly_cache),
            ("loaded", costs.needs_load),
            ("evicts-nothing", costs.evicts),
            ("spares-cache", costs.overwrites_cache),
            ("spares-cache", costs.older_side_request),
            ("turn", costs.recently_used),
        ]
    ),
    "fastest": Strategy(
        [
            ("unmeasured", costs.not_worth_measuring),
            ("fastest", costs.finish_time),
            ("fastest", costs.recently_used),
        ],
        may_wait=True,
        moves_streams=True,
    ),
    "weighted": Strategy([("share", costs.ahead_of_share)], may_wait=True, keeps_shares=True),
}
