"""Holds calls until a backend has a slot for them, and grants leases.

Every method is synchronous. Choosing and counting are one step, and giving back needs no
`await`, so a cancellation can split neither.
"""

from collections.abc import Sequence
from itertools import count
from typing import Protocol

from app.ollama.replies import Usage
from app.scheduling import strategies
from app.scheduling.demand import Constraints, Demand
from app.scheduling.pool import BackendPool
from app.scheduling.queue import ModelQueue, Ticket, in_order
from app.scheduling.state import Backend, Lease, Runner
from app.scheduling.strategies import STRATEGIES, PickContext

_LOOKAHEAD = 8
"""How far past calls that prefer to wait the scheduler looks for one that does not."""


class Observer(Protocol):
    """Hears of what other replicas need to know. It must not block."""

    def changed(self) -> None: ...

    def finished(self, lease: Lease, usage: Usage, now: float) -> None: ...


class Dispatcher:
    """The queues, and the choice of a runner. `Scheduler` adds all that changes the choice."""

    def __init__(self) -> None:
        self.pool = BackendPool()
        self.strategy = "least-inflight"
        self.queued = 0
        self.queues: dict[str, ModelQueue] = {}
        self._observer: Observer | None = None
        self._arrivals = count()
        self._turns = count(1)
        self._held_back: set[str] = set()
        """Models whose calls wait on more than their own slots, so any release may free them."""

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
            ready = _ready(candidates, now)
            lease = self._place(ticket, ready, candidates, 0, now) if ready else None
            if lease or not candidates:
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
        for model in list(self.queues):
            self._dispatch(model, now)

    def _dispatch(self, model: str, now: float) -> None:
        self._held_back.discard(model)
        suitable: dict[Constraints, list[Runner]] = {}  # a grant changes who has room, but not this
        while model in self.queues and self._serve_one(model, suitable, now):
            pass

    def _serve_one(self, model: str, suitable: dict[Constraints, list[Runner]], now: float) -> bool:
        queue = self.queues[model]
        open_lanes, choices = [], {}
        for lane in queue.lanes.values():
            if (candidates := suitable.get(lane.constraints)) is None:
                candidates = suitable[lane.constraints] = self.pool.candidates(
                    lane.constraints, now
                )
            if not candidates and not self.pool.has_unprobed:
                self._answer(lane.tickets[0], None, now)
                return True
            if ready := _ready(candidates, now):
                open_lanes.append(lane)
                choices[lane.constraints] = (ready, candidates)
        if not open_lanes:
            return False

        front = in_order(open_lanes, _LOOKAHEAD, now)
        for position, ticket in enumerate(front):
            # The last call in view decides for the whole backlog behind it.
            before = len(queue) - 1 if ticket is front[-1] else position
            if lease := self._place(ticket, *choices[ticket.demand.constraints], before, now):
                self._answer(ticket, lease, now)
                return True
        self._held_back.add(model)
        return False

    def _place(
        self,
        ticket: Ticket,
        ready: Sequence[Runner],
        candidates: Sequence[Runner],
        queued_before: int,
        now: float,
    ) -> Lease | None:
        if ticket.passed_up_since is None:
            ticket.passed_up_since = now
        waited = now - ticket.passed_up_since
        context = PickContext(ticket.demand, ready, candidates, queued_before, waited, now)
        runner, why = STRATEGIES[self.strategy](context)
        if not runner.has_room and not runner.can_go_ahead(now):
            return None
        if self.strategy == "weighted":
            strategies.charge_share(context, runner)
        return self._grant(runner, ticket.demand, why, now)

    def _grant(self, runner: Runner, demand: Demand, why: str, now: float) -> Lease:
        backend = runner.backend
        lease = Lease(demand, now, now, backend=backend, runner=runner, why=why)
        lease.load_elsewhere = backend.load_elsewhere
        if runner.in_flight >= runner.slots.count:
            lease.why, lease.is_ahead, lease.tested_slot_count = (
                "sent-ahead",
                True,
                runner.slots.count,
            )
            runner.slots.sent_ahead(now)
        size, options = runner.info.size, runner.heeds(demand.constraints.options)
        lease.is_cold = backend.memory.use(runner.model, size, options, now)
        if lease.is_cold:
            runner.caches.clear()
        lease.cached_size = runner.caches.take(demand.prompt)
        backend.last_turn = next(self._turns)
        backend.leases[lease] = runner.leases[lease] = None
        return lease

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


def _ready(candidates: Sequence[Runner], now: float) -> list[Runner]:
    """The lowest tier's runners with a free slot or, if none has one, with room to go ahead."""
    ready = [each for each in candidates if each.has_room] or [
        each for each in candidates if each.can_go_ahead(now)
    ]
    if len(ready) < 2:
        return ready
    tier = min(each.backend.settings.tier for each in ready)
    return [each for each in ready if each.backend.settings.tier == tier]
