"""Holds calls until a backend has a slot for them, and grants leases.

Every method is synchronous. Choosing and counting are one step, and giving back needs no
`await`, so a cancellation can split neither. Each serves the calls that its change lets through.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count
from typing import Protocol

from app.protocol.inventory import Listing
from app.protocol.missed import MissedChanges
from app.protocol.replies import Usage
from app.runtime.budget import Budget
from app.scheduling import reclaim
from app.scheduling.demand import Constraints, Demand, Priority
from app.scheduling.estimates.learning import Estimates
from app.scheduling.health.blame import Health, Timings
from app.scheduling.policy.picker import Pick, Picker
from app.scheduling.policy.swaps import Swaps
from app.scheduling.pool import BackendPool
from app.scheduling.queue.lanes import Lane, ModelQueue, Ticket, in_order
from app.scheduling.queue.overtaking import Choices
from app.scheduling.state import Backend, Lease, LeaseOwner, Runner, Stage
from app.settings import BackendSettings
from app.settings.schema import RoutingSettings, Settings

_MAINTENANCE = Demand(Constraints(None, takes_slot=False))
_LOOKAHEAD = 16
"""How far the scheduler looks for a call that is cached, or that does not prefer to wait."""


class Observer(Protocol):
    """Hears of what other replicas need to know. It must not block."""

    def changed(self) -> None: ...

    def finished(self, lease: Lease, usage: Usage, now: float) -> None: ...


class Scheduler:
    def __init__(self, timings: Timings | None = None):
        self.pool = BackendPool()
        self.health = Health(self.pool, self.wake, timings or Timings())
        self.estimates = Estimates(self.wake)
        self.queues: dict[str, ModelQueue] = {}
        self.queued = 0
        self.routing = RoutingSettings()
        self.swaps = Swaps(self.pool, self.queues)
        self.picker = Picker(self.pool, self.swaps, self.routing)
        self._observer: Observer | None = None
        self._arrivals, self._turns = count(), count(1)
        self._hedges = Budget(share=0.2, most=10)
        self._held_back: set[str] = set()
        """Models whose calls wait on more than their own slots, so any release may free them."""
        self._shared: set[Runner] = set()
        self._wanted_elsewhere: dict[Runner, float] = {}

    def subscribe(self, observer: Observer) -> None:
        self._observer = observer

    def on_build_replaced(self, listener: Callable[[Runner, str], None]) -> None:
        """It hears the old build when a change that the operator made replaces or removes one."""
        self.pool.on_replaced = listener

    def wake(self, now: float) -> None:
        self._dispatch_each(self.queues, now)

    def tick(self, now: float) -> None:
        """Call a few times a second, for what changes with time alone."""
        self.wake(now)
        self._stop(reclaim.evacuations(self.pool, now), now)
        if self.pool.reclaimable:
            self._make_room(reclaim.outside_claims(self.pool, self._wanted_elsewhere, now), now)
        if self.routing.hedge and not (strategy := self.picker.strategy).keeps_shares:
            slow = reclaim.stragglers(self.pool, self.queues, strategy, now)
            for lease, runner in chain(slow, reclaim.rescues(self.pool, now)):
                self._hedge(lease, runner, now)

    # What changed in the fleet

    def configure(self, backends: list[BackendSettings], settings: Settings, now: float) -> None:
        if (routing := settings.routing) != self.routing:
            self.routing, self.picker = routing, Picker(self.pool, self.swaps, routing)
        self.pool.configure(backends, settings.allow_cloud)
        self.wake(now)

    def set_draining(self, backend: Backend, is_draining: bool, now: float) -> None:
        self._note_withdrawal(backend, is_draining, now)
        backend.is_draining = is_draining
        self.wake(now)
        self._notify()

    def set_paused(self, backend: Backend, is_paused: bool, now: float) -> None:
        self._note_withdrawal(backend, is_paused, now)
        backend.is_paused = is_paused
        self.wake(now)

    def set_falling_asleep(self, backend: Backend, is_falling_asleep: bool, now: float) -> None:
        backend.is_falling_asleep = is_falling_asleep
        self.wake(now)

    def set_change(self, backend: Backend, model: str, stage: Stage | None, now: float) -> None:
        backend.changes.pop(model, None)
        backend.changes |= {model: stage} if stage else {}
        self.wake(now)

    def changes_missed(self, missed: MissedChanges, now: float) -> None:
        self.pool.take_missed(missed)
        self.wake(now)

    def installed_listed(self, backend: Backend, listing: Listing, now: float) -> None:
        if backend in self.pool:
            self.pool.update_installed(backend, listing)
            self.wake(now)

    def loaded_listed(self, backend: Backend, listing: Listing, asked: float, now: float) -> None:
        if backend in self.pool:
            knew_before = bool(backend.memory.min_overflow_bytes)
            was_holding = self.swaps.may_hold_back(now)
            backend.update_loaded(listing, asked)
            stuck = self.swaps.loaded_listed(backend, knew_before, now)
            if self.routing.preempt and not self.picker.strategy.keeps_shares:
                self._stop((e for e in stuck if reclaim.can_stop(e, self.pool, now)), now)
            self._dispatch_each(self.queues if was_holding else (), now)

    def load_shared(
        self,
        in_flight: Mapping[str, int],
        held: Mapping[Runner, int],
        reserved: Mapping[Runner, int],
        wanted: dict[Runner, float],
        now: float,
    ) -> None:
        """Other replicas' requests, the slots that they hold or take next, and their urgency."""
        for name, backend in self.pool.backends.items():
            backend.load_elsewhere = in_flight.get(name, 0)
        former, self._shared, self._wanted_elsewhere = self._shared, {*held, *reserved}, wanted
        for runner in former | self._shared:
            runner.held_elsewhere, runner.reserved = held.get(runner, 0), reserved.get(runner, 0)
        self.wake(now)

    # A call's way from the queue to its release

    def submit(self, ticket: Ticket, now: float) -> None:
        """The ticket may be answered before this returns."""
        demand, wanted = ticket.demand, ticket.demand.constraints
        if (model := wanted.model) is None or not wanted.takes_slot:
            backend = self.pool.least_busy(wanted, now)
            ticket.answer(self._grant_without_slot(backend, demand, now) if backend else None)
            return
        if model not in self.queues:
            candidates = self.pool.candidates(wanted, now)
            choices = self.picker.choices(candidates, demand.priority, now)
            pick = self.picker.pick(ticket, choices, {}, now) if choices[0] else None
            if pick or not (candidates or demand.waits_until > now or self.pool.has_unprobed):
                ticket.answer(self._grant_pick(pick, now) if pick else None)
                return
            self.queues[model] = ModelQueue()
        ticket.submitted, ticket.arrival = now, next(self._arrivals)
        is_first = self.queues[model].add(ticket, now)
        self.queued += 1
        if is_first:
            self._notify()
        if is_first or model in self._held_back:  # otherwise its lane is known to be blocked
            self._dispatch(model, now)

    def withdraw(self, ticket: Ticket, served: float | None = None) -> None:
        """Harmless for a ticket that has been answered."""
        if ticket.place is not None:
            model = ticket.demand.constraints.model or ""
            self.queues[model].remove(ticket, served)
            self.queued -= 1
            if not self.queues[model].lanes:
                del self.queues[model]

    @contextmanager
    def lease_for_maintenance(self, backend: Backend, now: float) -> Iterator[Lease]:
        """For work that is no client's call, such as a pull. It counts as load and never waits."""
        lease = self._grant_without_slot(backend, _MAINTENANCE, now)
        try:
            yield lease
        finally:
            self.release(lease, now)

    def attempt_began(self, lease: Lease, owner: LeaseOwner, now: float) -> None:
        lease.owner = owner
        self.estimates.request_sent(lease, now)

    def reply_began(self, lease: Lease, now: float, is_answer: bool = True) -> None:
        if not lease.first_byte_at:
            lease.first_byte_at = now
            if lease.runner:
                lease.runner.penalties.answered()
                if is_answer:
                    lease.runner.context.ran(lease.granted, now)

    def chunk_received(self, lease: Lease, now: float) -> None:
        lease.chunks_received += 1
        if lease.queued_upstream and (runner := lease.runner):
            runner.slots.count_concurrent_streams(runner.leases)
            if runner.in_flight <= runner.slots.count:
                lease.queued_upstream = False
                self._dispatch(runner.model, now)

    def hedge_promoted(self, lease: Lease) -> None:
        """The attempt that it raced has ended, so it is no longer spare work."""
        lease.is_hedge = False

    def release(self, lease: Lease, now: float, usage: Usage | None = None) -> None:
        """`usage` is given if the reply was complete."""
        backend, runner = lease.backend, lease.runner
        del backend.leases[lease]
        if runner is None:
            return
        del runner.leases[lease]
        lease.owner, backend.used_at = None, now
        self.pool.reclaimable.pop(lease, None)
        runner.slots.stream_ended()
        if lease.demand.constraints.options.num_ctx:
            runner.context.num_ctx_used(now)
        backend.answer_tokens += usage.answer_tokens if usage else lease.chunks_received
        # In each of these cases it may have kept other models waiting too.
        is_limited = backend.health.slow_start_limit or self.swaps.may_hold_back(now)
        freed = self.queues.keys() if is_limited or lease.is_hedge else self._held_back
        if usage:
            self._succeeded(lease, runner, usage, now)
        self._notify()
        ahead = [each for each in runner.leases if each.queued_upstream]
        if ahead and len(runner.leases) - len(ahead) < runner.slots.count:
            ahead[0].queued_upstream, ahead[0].started = False, now
        if not lease.is_stopping:  # its run goes on, unless it was stopped for another's sake
            self._dispatch(runner.model, now)
        if freed or lease.is_stopping:
            self._dispatch_each({runner.model, *freed}, now)

    def _succeeded(self, lease: Lease, runner: Runner, usage: Usage, now: float) -> None:
        runner.backend.health.succeeded(now)
        runner.penalties.succeeded(lease.demand.constraints.options, now)
        self.estimates.answered(lease, runner, usage, self._observer is not None, now)
        self._hedges.earn()
        if lease.share_lost is not None:
            self.picker.advisor.note(lease.share_lost, now)
        if (
            runner.model in self.queues
            and not lease.backend.is_paused
            and runner.slots.begin_test()
        ):
            self.estimates.on_slot_test(runner)
        if self._observer:
            self._observer.finished(lease, usage, now)

    def _dispatch_each(self, models: Iterable[str], now: float) -> None:
        """Where only one of them fits, it should be the one that has gone longest unserved."""

        def need(model: str) -> tuple[Priority, bool, float, str]:
            queue = self.queues[model]
            served = min(lane.served for lane in queue.lanes.values())
            is_running = any(each.in_flight for each in self.pool.holders.get(model, ()))
            return queue.best_priority, is_running, served, model

        waiting = [model for model in models if model in self.queues]
        for model in sorted(waiting, key=need) if len(waiting) > 1 else waiting:
            self._dispatch(model, now)

    def _dispatch(self, model: str, now: float) -> None:
        self._held_back.discard(model)
        suitable: dict[Constraints, list[Runner]] = {}  # a grant changes who has room, but not this
        while model in self.queues and self._serve_one(model, suitable, now):
            pass
        if self.pool.reclaimable and model in self.queues:
            self._make_room(reclaim.queued_claims(self.pool, self.queues[model], now), now)

    def _serve_one(self, model: str, suitable: dict[Constraints, list[Runner]], now: float) -> bool:
        queue = self.queues[model]
        priority, open_lanes, known = queue.best_priority, [], dict[Constraints, Choices]()

        def choices_for(constraints: Constraints) -> Choices:
            if (choices := known.get(constraints)) is None:
                if (candidates := suitable.get(constraints)) is None:
                    candidates = suitable[constraints] = self.pool.candidates(constraints, now)
                choices = known[constraints] = self.picker.choices(candidates, priority, now)
            return choices

        for lane in queue.lanes.values():
            if choices_for(lane.constraints)[0]:
                open_lanes.append(lane)
            elif not suitable[lane.constraints] and self._refuse(lane, now):
                return True
        if not open_lanes:
            return False
        front = in_order(open_lanes, _LOOKAHEAD, now)
        if (pick := self.picker.among(front, len(queue), choices_for, now)) is None:
            self._held_back.add(model)
            return False
        lease = self._grant_pick(pick, now)
        lease.has_aged = lease.demand.priority is Priority.LOW and queue.has_aged(pick.ticket, now)
        self.withdraw(pick.ticket, served=now)
        pick.ticket.answer(lease)
        return True

    def _refuse(self, lane: Lane, now: float) -> bool:
        """Answers the calls of a lane that has no backend left, unless they wait for its return."""
        tickets = () if self.pool.has_unprobed else lane.tickets
        expired = [each for each in tickets if each.demand.waits_until <= now]
        for ticket in expired:
            self.withdraw(ticket, served=now)
            ticket.answer(None)
        return bool(expired)

    def _grant_pick(self, pick: Pick, now: float) -> Lease:
        lease = self._grant(pick.runner, pick.ticket.demand, pick.why, now)
        lease.share_lost = pick.share_lost
        return lease

    def _grant(self, runner: Runner, demand: Demand, why: str, now: float) -> Lease:
        backend, slots = runner.backend, runner.slots
        lease = Lease(demand, now, now, backend=backend, runner=runner, why=why, limit=slots.count)
        lease.load_elsewhere, lease.build = backend.load_elsewhere, runner.steady_build
        if runner.in_flight >= slots.count:
            lease.why, lease.queued_upstream = "sent-ahead", True
            lease.probed_slot_count = slots.count
            lease.limit += runner.useful_ahead(now) or 1
            slots.sent_ahead(now)
        lease.shares_backend = len(backend.leases) > len(runner.leases)
        if not runner.leases and not runner.is_loaded_for(demand.constraints.options):
            lease.is_cold = True
            self.swaps.load_began(runner, now)
        backend.last_turn = next(self._turns)
        backend.leases[lease] = runner.leases[lease] = None
        if demand.priority is Priority.LOW or why == "hedge":
            self.pool.reclaimable[lease] = None
        return lease

    def _grant_without_slot(self, backend: Backend, demand: Demand, now: float) -> Lease:
        lease = Lease(demand, now, now, backend=backend, runner=None, why="needs-no-slot")
        backend.leases[lease] = None
        return lease

    def _make_room(self, claims: Iterable[reclaim.Claim], now: float) -> None:
        for claim in claims:
            self._stop(reclaim.in_the_way(claim, self.pool, self.routing.preempt, now), now)

    def _stop(self, leases: Iterable[Lease], now: float, faster: Runner | None = None) -> None:
        for lease in leases:
            if lease.owner and lease.runner and not lease.is_stopping:
                lease.is_stopping, lease.runner.preempted_at = True, now
                lease.owner.stop(lease, faster)

    def _hedge(self, lease: Lease, runner: Runner, now: float) -> None:
        """A stream cannot be raced, so it moves."""
        if lease.owner and self._hedges.spend(now):
            lease.was_hedged = True
            if lease.demand.streams:
                self._stop([lease], now, faster=runner)
            else:
                (hedge := self._grant(runner, lease.demand, "hedge", now)).is_hedge = True
                hedge.owner, hedge.was_hedged = lease.owner, True
                lease.owner.hedge(hedge)

    def _note_withdrawal(self, backend: Backend, is_withdrawn: bool, now: float) -> None:
        if is_withdrawn and not backend.is_withdrawn and backend.health.is_reachable:
            backend.out_since = now

    def _notify(self) -> None:
        if self._observer:
            self._observer.changed()
