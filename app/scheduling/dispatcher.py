"""Holds calls until a backend has a slot for them, and grants leases.

Every method is synchronous. Choosing and counting are one step, and giving back needs no
`await`, so a cancellation can split neither.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Protocol

from app.ollama.replies import Usage
from app.scheduling import forecast, overtaking, preemption, strategies
from app.scheduling.demand import Constraints, Demand, Priority
from app.scheduling.lost_time import LostTime
from app.scheduling.overtaking import Choices
from app.scheduling.pool import BackendPool
from app.scheduling.queue import Lane, ModelQueue, Ticket, in_order
from app.scheduling.state import Backend, Lease, Runner
from app.scheduling.strategies import STRATEGIES, PickContext
from app.scheduling.swaps import Swaps
from app.settings.schema import RoutingSettings

_LOOKAHEAD = 16
"""How far the scheduler looks for a call that is cached, or that does not prefer to wait."""


class Observer(Protocol):
    """Hears of what other replicas need to know. It must not block."""

    def changed(self) -> None: ...

    def finished(self, lease: Lease, usage: Usage, now: float) -> None: ...


class Dispatcher:
    """The queues, and the choice of a runner. `Scheduler` adds all that changes the choice."""

    def __init__(self) -> None:
        self.pool = BackendPool()
        self.routing = RoutingSettings()
        self.queued = 0
        self.queues: dict[str, ModelQueue] = {}
        self.swaps = Swaps(self.pool, self.queues)
        self.lost_time = LostTime()
        self._observer: Observer | None = None
        self._arrivals = count()
        self._turns = count(1)
        self._held_back: set[str] = set()
        """Models whose calls wait on more than their own slots, so any release may free them."""
        self._copies: set[Lease] = set()
        self._low_leases = 0

    def subscribe(self, observer: Observer) -> None:
        self._observer = observer

    def submit(self, ticket: Ticket, now: float) -> None:
        """The ticket may be answered before this returns."""
        demand = ticket.demand
        model = demand.constraints.model
        if model is None or not demand.constraints.takes_slot:
            ticket.answer(self._lease_without_slot(demand, now))
            return
        if model not in self.queues:
            candidates = self.pool.candidates(demand.constraints, now)
            choices = self._choices(candidates, demand.priority, now)
            lease = self._place(ticket, choices, 0, now) if choices[0] else None
            if lease or (not candidates and demand.waits_until <= now):
                ticket.answer(lease)
                return
            self.queues[model] = ModelQueue()
        ticket.submitted, ticket.arrival = now, next(self._arrivals)
        is_first = self.queues[model].add(ticket, now)
        self.queued += 1
        if is_first:
            self._notify()
        if is_first or model in self._held_back:  # otherwise its lane is known to be blocked
            self._dispatch(model, now)

    def withdraw(self, ticket: Ticket) -> None:
        """Harmless for a ticket that has been answered."""
        if ticket.place is not None:
            self._dequeue(ticket)

    def dispatch_all(self, now: float) -> None:
        """Call now and then, since ejections and preferences expire with time alone."""
        self._dispatch_each(self.queues, now)

    def _dispatch_each(self, models: Iterable[str], now: float) -> None:
        """Where only one of them fits, it should be the one that has gone longest unserved."""

        def need(model: str) -> tuple[Priority, bool, float]:
            queue = self.queues[model]
            served = min(lane.served for lane in queue.lanes.values())
            return queue.best_priority, bool(self.swaps.running(model)), served

        waiting = [model for model in models if model in self.queues]
        for model in sorted(waiting, key=need) if len(waiting) > 1 else waiting:
            self._dispatch(model, now)

    def _dispatch(self, model: str, now: float) -> None:
        self._held_back.discard(model)
        suitable: dict[Constraints, list[Runner]] = {}  # a grant changes who has room, but not this
        while model in self.queues and self._serve_one(model, suitable, now):
            pass
        if self._low_leases and self.routing.preempt and model in self.queues:
            self._preempt_for(self.queues[model], now)

    def _serve_one(self, model: str, suitable: dict[Constraints, list[Runner]], now: float) -> bool:
        queue = self.queues[model]
        priority, open_lanes = queue.best_priority, []
        known: dict[Constraints, Choices] = {}

        def choices_for(constraints: Constraints) -> Choices:
            if (choices := known.get(constraints)) is None:
                if (candidates := suitable.get(constraints)) is None:
                    candidates = suitable[constraints] = self.pool.candidates(constraints, now)
                choices = known[constraints] = self._choices(candidates, priority, now)
            return choices

        for lane in queue.lanes.values():
            if choices_for(lane.constraints)[0]:
                open_lanes.append(lane)
            elif (
                not suitable[lane.constraints]
                and not self.pool.has_unprobed
                and self._refuse(lane, now)
            ):
                return True
        if not open_lanes:
            return False

        front = in_order(open_lanes, _LOOKAHEAD, now)
        first, is_default = 0, self.routing.strategy == "least-inflight"
        if len(front) > 1 and self.routing.strategy != "weighted":
            first = overtaking.best_cached(front, lambda each: choices_for(each.demand.constraints))
        for position in dict.fromkeys((first, *range(len(front)))) if first else range(len(front)):
            ticket = front[position]
            # The last call in view decides for the whole backlog behind it.
            is_last = ticket is front[-1] and len(queue) > len(front)
            before = len(queue) - 1 if is_last else position * (position != first)
            choices = choices_for(ticket.demand.constraints)
            if is_default and ticket.demand.client != front[-1].demand.client:
                choices = _without_slow_trials(choices, now)
            if choices[0] and (lease := self._place(ticket, choices, before, now)):
                if first and position == first:
                    overtaking.note_overtaking(ticket, front[:first])
                    lease.why = "cached-first"
                self._answer(ticket, lease, now)
                return True
        self._held_back.add(model)
        return False

    def _refuse(self, lane: Lane, now: float) -> bool:
        """Answers the calls of a lane that has no backend left, unless they wait for its return."""
        expired = [each for each in lane.tickets if each.demand.waits_until <= now]
        for ticket in expired:
            if ticket.place is not None:
                self._answer(ticket, None, now)
        return bool(expired)

    def _choices(self, candidates: Sequence[Runner], priority: Priority, now: float) -> Choices:
        """The lowest tier's runners with a free slot or, if none has one, with room to go ahead."""
        if self.swaps.may_hold_back(now) and self.routing.strategy != "weighted":
            candidates = [each for each in candidates if not self.swaps.must_wait(each, now)]
        if self._copies and any(
            each.backend is copy.backend for each in candidates for copy in self._copies
        ):
            self._stop_copies(each.backend for each in candidates)
            return [], candidates  # in a moment those backends are idle
        ready = [each for each in candidates if each.has_room]
        ready = ready or [each for each in candidates if each.can_go_ahead(now)]
        if (self._low_leases or priority is Priority.LOW) and self.routing.preempt:
            ready = [
                each
                for each in ready
                if each.has_room or preemption.may_go_ahead(each, priority, now)
            ]
        if len(ready) > 1:
            tier = min(each.backend.settings.tier for each in ready)
            ready = [each for each in ready if each.backend.settings.tier == tier]
        return ready, candidates

    def _place(
        self, ticket: Ticket, choices: Choices, queued_before: int, now: float
    ) -> Lease | None:
        if ticket.passed_up_since is None:
            ticket.passed_up_since = now
        passed_up_for = now - ticket.passed_up_since
        context = PickContext(ticket.demand, *choices, queued_before, passed_up_for, now)
        strategy = self.routing.strategy
        runner, why = STRATEGIES[strategy](context)
        if not runner.has_room and not runner.can_go_ahead(now):
            return None
        if strategy == "weighted":
            strategies.charge_share(context, runner)
        elif strategy == "least-inflight":
            self.lost_time.note(context, runner, self.queued)
        if why == "unmeasured":
            runner.fleet_speed.busy_seconds = 0
        elif runner.backend.memory.too_much and runner.leases and self.swaps.waiting_rivals(runner):
            why = "same-model"
        return self._grant(runner, ticket.demand, why, now)

    def _grant(self, runner: Runner, demand: Demand, why: str, now: float) -> Lease:
        backend, slots = runner.backend, runner.slots
        lease = Lease(demand, now, now, backend=backend, runner=runner, why=why, limit=slots.count)
        lease.load_elsewhere = backend.load_elsewhere
        if runner.in_flight >= slots.count:
            lease.why, lease.is_ahead, lease.tested_slot_count = "sent-ahead", True, slots.count
            lease.limit += runner.useful_ahead(now) or 1
            slots.sent_ahead(now)
        size, options = runner.info.size, runner.heeds(demand.constraints.options)
        lease.shares_backend = len(backend.leases) > len(runner.leases)
        evicts = not lease.shares_backend
        lease.is_cold = backend.memory.use(runner.model, size, options, now, evicts)
        if lease.is_cold:
            runner.caches.clear()
            self.swaps.load_began(runner, now)
        lease.cached_size, lease.newer_caches = runner.caches.take(demand.prompt)
        backend.last_turn = next(self._turns)
        backend.leases[lease] = runner.leases[lease] = None
        self._low_leases += demand.priority is Priority.LOW
        return lease

    def _preempt_for(self, queue: ModelQueue, now: float) -> None:
        for lane in queue.lanes.values():
            if lane.priority is not Priority.LOW:
                candidates = self.pool.candidates(lane.constraints, now)
                self._displace(preemption.victims(candidates, now - lane.tickets[0].submitted, now))

    def _stop_copies(self, backends: Iterable[Backend]) -> None:
        wanted = set(backends)
        self._displace([each for each in self._copies if each.backend in wanted])

    def _displace(self, leases: Iterable[Lease], is_too_slow: bool = False) -> None:
        for lease in leases:
            if lease.holder and not lease.is_leaving:
                lease.is_leaving = True
                lease.holder.give_way(is_too_slow)

    def _lease_without_slot(self, demand: Demand, now: float) -> Lease | None:
        def load(backend: Backend) -> tuple[bool, int]:
            return backend.name in demand.constraints.tried, len(backend.leases)

        backend = min(self.pool.eligible(demand.constraints, now), key=load, default=None)
        return self._grant_without_slot(backend, demand, now) if backend else None

    def _grant_without_slot(self, backend: Backend, demand: Demand, now: float) -> Lease:
        lease = Lease(demand, now, now, backend=backend, runner=None, why="needs-no-slot")
        backend.leases[lease] = None
        return lease

    def _notify(self) -> None:
        if self._observer:
            self._observer.changed()

    def _answer(self, ticket: Ticket, lease: Lease | None, now: float) -> None:
        self._dequeue(ticket, served=now)
        ticket.answer(lease)

    def _dequeue(self, ticket: Ticket, served: float | None = None) -> None:
        model = ticket.demand.constraints.model or ""
        self.queues[model].remove(ticket, served)
        self.queued -= 1
        if not self.queues[model].lanes:
            del self.queues[model]


def _without_slow_trials(choices: Choices, now: float) -> Choices:
    """A trial that will probably wait longest is left to a call that is further back.

    Only the default needs this: `fastest` forecasts the wait, and `weighted` keeps to its shares.
    """
    ready, candidates = choices
    if not any(each.slots.trial_would_wait for each in ready):
        return choices
    waits = {each: forecast.time_to_a_slot(each, now) for each in candidates}
    soonest = min(waits.values())
    return [
        each for each in ready if not each.slots.trial_would_wait or waits[each] <= soonest
    ], candidates
