"""Chooses which waiting call goes next, and the runner that takes it."""

from collections.abc import Sequence

from msgspec import Struct

from app.scheduling.demand import Priority
from app.scheduling.estimates import forecast
from app.scheduling.policy.advisor import StrategyAdvisor, share_lost
from app.scheduling.policy.seconds import Case
from app.scheduling.policy.strategies import STRATEGIES
from app.scheduling.policy.swaps import Swaps
from app.scheduling.pool import BackendPool
from app.scheduling.queue import overtaking
from app.scheduling.queue.lanes import Ticket
from app.scheduling.queue.overtaking import Choices, ChoicesFor
from app.scheduling.state import Runner
from app.settings.schema import RoutingSettings

PATIENCE = 1.0
"""A call waits this long behind low-priority work, before that work is pre-empted."""


class Pick(Struct):
    ticket: Ticket
    runner: Runner
    why: str
    share_lost: float | None


class Picker:
    def __init__(self, pool: BackendPool, swaps: Swaps, routing: RoutingSettings):
        self._pool = pool
        self._swaps = swaps
        self._preempts = routing.preempt
        self.strategy = STRATEGIES[routing.strategy]
        self.advisor = StrategyAdvisor()

    def choices(self, candidates: Sequence[Runner], priority: Priority, now: float) -> Choices:
        """The lowest tier's runners with a free slot or, if none has one, with room to go ahead."""
        if self._swaps.may_hold_back(now):
            held = self._swaps.held_back(candidates, now)
            if self.strategy.keeps_shares:  # Ollama can swap by itself, but a router cannot wait
                held = [each for each in held if each.backend.server.max_models]
            candidates = [each for each in candidates if each not in held]
        ready = [each for each in candidates if each.has_room]
        if not self._pool.reclaimable and priority is not Priority.LOW:
            ready = ready or [each for each in candidates if each.can_go_ahead(now)]
        else:
            hedges = [e for each in candidates for e in each.backend.leases if e.is_hedge]
            ready = [each for each in ready if not _behind_a_hedge(each)]
            if not ready and not hedges:  # a hedge's slot is better than a place ahead
                ready = [each for each in candidates if self._may_go_ahead(each, priority, now)]
        if len(ready) > 1:
            tier = min(each.backend.settings.tier for each in ready)
            ready = [each for each in ready if each.backend.settings.tier == tier]
        return ready, candidates

    def among(
        self, front: Sequence[Ticket], queued: int, choices_for: ChoicesFor, now: float
    ) -> Pick | None:
        """`front` is the first of the `queued` calls for one model, in order."""
        first = 0
        if len(front) > 1 and not self.strategy.keeps_shares:
            first = overtaking.best_cached(front, choices_for)
        planned: dict[Runner, float] = {}
        for position in dict.fromkeys((first, *range(len(front)))) if first else range(len(front)):
            ticket = front[position]
            if ticket is front[-1] and position not in (0, first):
                # Count the rest of the queue as waiting before the last call that is examined.
                for runner in planned:
                    planned[runner] *= (queued - 1) / position
            choices = choices_for(ticket.demand.constraints)
            if choices[0] and (pick := self.pick(ticket, choices, planned, now)):
                if first and position == first:
                    overtaking.note_overtaking(ticket, front[:first])
                    pick.why = "cached-first"
                return pick
            if any(each.context.is_shared for each in choices[0]):
                break  # or short prompts would keep a long one out for ever
        return None

    def pick(
        self, ticket: Ticket, choices: Choices, planned: dict[Runner, float], now: float
    ) -> Pick | None:
        """None if the strategy would rather wait. The call then adds its work to `planned`."""
        (ready, candidates), strategy = choices, self.strategy
        if self._pool.has_other_kinds:
            ready = [each for each in ready if forecast.fits_beside_others(each, ticket.demand)]
        if not ready:
            return None
        if ticket.passed_up_since is None:
            ticket.passed_up_since = now
        case = Case(
            ticket.demand, now, planned, now - ticket.passed_up_since, bool(ticket.submitted)
        )
        tier = ready[0].backend.settings.tier
        in_reach = [each for each in candidates if each.backend.settings.tier <= tier]
        if strategy.keeps_shares:
            in_reach = [each for each in in_reach if each.backend.settings.tier == tier]
        runner, why = strategy.pick(in_reach if strategy.may_wait else ready, case)
        if runner not in ready and not self._may_go_ahead(runner, ticket.demand.priority, now):
            work = forecast.run_time(runner, ticket.demand, case.cached_size(runner), now)
            planned[runner] = planned.get(runner, 0) + work / runner.slots.count
            return None
        for sharer in in_reach if strategy.keeps_shares else ():
            sharer.credit += sharer.backend.settings.weight
            runner.credit -= sharer.backend.settings.weight
        if runner.leases and self._swaps.waiting_rivals(runner):
            why = "same-model"
        lost = None if strategy.may_wait else share_lost(in_reach, case, runner)
        return Pick(ticket, runner, why, lost)

    def _may_go_ahead(self, runner: Runner, priority: Priority, now: float) -> bool:
        """Once requests are inside the server, their order is out of Corral's hands."""
        if not runner.can_go_ahead(now) or any(lease.is_hedge for lease in runner.leases):
            return False
        low = [lease for lease in runner.leases if lease.demand.priority is Priority.LOW]
        if priority is Priority.LOW:  # it could beat one that was sent just before it to the slot
            return not self._preempts or all(e.first_byte_at or e in low for e in runner.leases)
        return not (self._preempts and low) or forecast.time_to_a_slot(runner, now) <= PATIENCE


def _behind_a_hedge(runner: Runner) -> bool:
    """Another model's, for which it might have to wait."""
    return any(lease.is_hedge and lease.runner is not runner for lease in runner.backend.leases)
