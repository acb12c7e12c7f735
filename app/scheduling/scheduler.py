"""The scheduler's state changes only here, in methods that are named for what happened.

Each one also serves the calls that the change lets through. Those that may change a backend's
health return whether they did, so that the caller can log it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from app.ollama.faults import Fault
from app.ollama.inventory import ModelInfo
from app.ollama.prompts import Prompt
from app.ollama.replies import Usage
from app.ollama.requests import LoadOptions
from app.ollama.servers import ServerInfo
from app.scheduling.attribution import UNCERTAIN, PendingFailure, attribute
from app.scheduling.demand import Constraints, Demand, Priority
from app.scheduling.dispatcher import Dispatcher
from app.scheduling.hedging import HedgeBudget, stragglers
from app.scheduling.missed import MissedChanges
from app.scheduling.preemption import PATIENCE, blockers, victims
from app.scheduling.slots import Span
from app.scheduling.speed import cached_size, learn_from_defeat, learn_speed
from app.scheduling.state import Backend, Holder, Lease, Runner
from app.settings.schema import BackendSettings, HealthSettings, RoutingSettings

_MAINTENANCE = Demand(Constraints(None, takes_slot=False))
_LEAST_PATIENCE = 0.25
"""A caller who gives up sooner says nothing about the backend."""


class Timings(NamedTuple):
    """Seconds that no user needs to set."""

    frozen_after: float = 10
    """A backend that is down, and has sent nothing for this long, is frozen."""
    cool_down: float = 1
    """How long a runner is avoided after it has refused a request."""


class Scheduler(Dispatcher):
    def __init__(self, timings: Timings | None = None):
        super().__init__()
        self._timings = timings or Timings()
        self.probing: set[Runner] = set()
        """Runners that take no calls until their slots have been counted."""
        self._probes_due: list[Runner] = []
        self._shared: set[Runner] = set()
        """Runners that other replicas use or wait for."""
        self._urgent_elsewhere: Collection[Runner] = ()
        self._hedges = HedgeBudget()
        self.parked = 0
        """Calls that wait for something other than a slot, and count against the queue's limit."""

    def is_frozen(self, backend: Backend, now: float) -> bool:
        """Failing probes is not enough: an overloaded machine does that, and still answers."""
        silent_for = now - backend.last_response_at
        return not backend.health.is_reachable and silent_for > self._timings.frozen_after

    def tick(self, now: float) -> None:
        """Call a few times a second, for what changes with time alone."""
        self.dispatch_all(now)
        strategy = self.routing.strategy
        if self.routing.hedge and strategy != "weighted":
            for lease, runner in stragglers(self.pool, self.queues, strategy == "fastest", now):
                self._hurry(lease, runner, now)
        if self._low_leases and self.routing.preempt:
            self._preempt_for_unqueued(now)

    @contextmanager
    def parking(self) -> Iterator[None]:
        self.parked += 1
        try:
            yield
        finally:
            self.parked -= 1

    # What an operator did

    def configure(
        self,
        backends: Sequence[BackendSettings],
        routing: RoutingSettings,
        allow_cloud: bool,
        now: float,
    ) -> None:
        self.routing = routing
        self.pool.configure(backends, allow_cloud)
        self.dispatch_all(now)

    def set_draining(self, backend: Backend, is_draining: bool, now: float) -> None:
        if is_draining and not backend.is_draining and backend.health.is_reachable:
            backend.out_since = now
        backend.is_draining = is_draining
        self.dispatch_all(now)
        self._notify()

    def changes_missed(self, missed: MissedChanges, now: float) -> None:
        self.pool.missed = missed
        for backend in self.pool.backends.values():
            if backend.installed is not None:
                self.pool.update_installed(backend, backend.listed)
        self.dispatch_all(now)

    # What probes found

    def backend_responded(self, backend: Backend, now: float) -> None:
        backend.last_response_at = now

    def server_described(self, backend: Backend, server: ServerInfo, now: float) -> None:
        # One that only failed probes under load still has its streams. A restart ends them.
        is_streaming = any(lease.first_byte_at for lease in backend.leases)
        was_away = not backend.health.is_reachable and not is_streaming
        has_restarted = was_away or server != backend.server
        backend.server, backend.last_response_at = server, now
        self.pool.has_other_kinds |= not server.is_ollama
        if has_restarted:
            backend.reset()

    def probe_passed(self, backend: Backend, settings: HealthSettings, now: float) -> bool:
        if came_up := backend.health.probe_passed(settings, now):
            self.dispatch_all(now)
        return came_up

    def probe_failed(
        self, backend: Backend, settings: HealthSettings, reason: str, now: float
    ) -> bool:
        if went_down := backend.health.probe_failed(settings, reason):
            backend.out_since = now
            self.dispatch_all(now)
        if not backend.health.is_reachable:
            backend.memory.clear()  # its copies of models no longer count
        return went_down

    def installed_listed(self, backend: Backend, listing: dict[str, ModelInfo], now: float) -> None:
        if backend in self.pool:
            self.pool.update_installed(backend, listing)
            self.dispatch_all(now)

    def loaded_listed(self, backend: Backend, listing: dict[str, ModelInfo], asked: float) -> None:
        if backend in self.pool:
            knew_before = bool(backend.memory.too_much)
            backend.update_loaded(listing, asked)
            stuck = self.swaps.loaded_listed(backend, knew_before)
            if self.routing.strategy != "weighted":
                self._displace(each for each in stuck if each.holder and each.holder.can_stop())
            self.pool.has_contexts |= any(len(self.pool.contexts(model)) > 1 for model in listing)

    def take_due_probes(self) -> list[Runner]:
        """The caller counts the slots of each, and then calls one of the next two methods."""
        due, self._probes_due = self._probes_due, []
        return due

    def slots_probed(self, runner: Runner, at_least: int, is_exact: bool, now: float) -> None:
        runner.slots.probed(at_least, is_exact)
        runner.caches.clear()
        self._end_probe(runner, now)

    def slot_probe_postponed(self, runner: Runner, now: float) -> None:
        runner.slots.probe_postponed()
        self._end_probe(runner, now)

    # What happened to a lease

    @contextmanager
    def lease_for_maintenance(self, backend: Backend, now: float) -> Iterator[Lease]:
        """For work that is no client's call, such as a pull. It counts as load and never waits."""
        lease = self._grant_without_slot(backend, _MAINTENANCE, now)
        try:
            yield lease
        finally:
            self.release(lease, now)

    def attempt_began(self, lease: Lease, holder: Holder) -> None:
        lease.holder = holder

    def work_chosen(self, lease: Lease, size: int) -> None:
        """For a piece of a split call, whose size depends on the backend that it gets."""
        lease.demand.prompt = Prompt(size)

    def preloaded(self, runner: Runner, now: float) -> None:
        runner.backend.memory.use(runner.model, runner.info.size, LoadOptions(), now, evicts=False)
        runner.backend.memory.answered(runner.model, now)

    def caches_saved(self, runner: Runner, prefix_hashes: Collection[int]) -> None:
        runner.caches.on_disk = frozenset(prefix_hashes)

    def reply_began(self, lease: Lease, now: float) -> None:
        if not lease.first_byte_at:
            lease.first_byte_at = now
            if lease.runner:
                lease.runner.penalties.answered()

    def chunk_received(self, lease: Lease, now: float) -> None:
        lease.chunks_received += 1
        if lease.is_ahead and (runner := lease.runner):
            runner.slots.count_concurrent_streams(runner.leases)
            if runner.in_flight <= runner.slots.count:
                lease.is_ahead = False
                self._dispatch(runner.model, now)

    def connection_failed(self, backend: Backend, reason: str, now: float) -> bool:
        if went_down := backend.health.mark_down(reason):
            backend.out_since = now
            self.dispatch_all(now)
        return went_down

    def route_was_missing(self, backend: Backend, path: str) -> None:
        """Remembered until it restarts."""
        backend.missing_routes.add(path)
        self.pool.missing_routes.add(path)

    def attempt_failed(
        self, lease: Lease, fault: Fault, cause: str, now: float
    ) -> PendingFailure | None:
        """Call before `release`, so that the slot is not refilled blindly.

        What it returns must be passed to `call_ended`.
        """
        if (runner := lease.runner) is None:
            return None
        if fault is Fault.LOAD:
            runner.penalties.avoid(lease.demand.constraints.options, now)
        elif fault in (Fault.BUSY, Fault.MISSING):
            runner.penalties.cool_down(until=now + self._timings.cool_down)
        elif fault in UNCERTAIN:
            runner.penalties.pending_failures += 1
            runner.penalties.gave_garbage |= fault is Fault.GARBAGE
            return PendingFailure(lease, runner, fault, cause)
        return None

    def call_ended(
        self, failures: list[PendingFailure], winner: Lease | None, now: float
    ) -> list[Backend]:
        """`winner` is the lease on which it succeeded. Returns the backends that this ejects."""
        ejected = attribute(failures, winner, now)
        self.dispatch_all(now)
        return ejected

    def reply_never_began(self, lease: Lease, now: float) -> bool:
        """It is the backend's fault only if others were giving their answers."""
        others = self.pool.holders.get(lease.demand.constraints.model or "", ())
        is_alone = lease.runner is not None and lease.runner.penalties.last_success < lease.granted
        if not is_alone or all(each.penalties.last_success <= lease.granted for each in others):
            return False
        cause = "passes probes but does not answer requests"
        return lease.backend.health.record_failure(cause, lease.granted, now)

    def caller_gave_up(self, lease: Lease, now: float) -> None:
        """That shows a hung runner if it keeps happening while its peers answer."""
        runner, constraints = lease.runner, lease.demand.constraints
        if not runner or lease.first_byte_at or lease.is_ahead or constraints.backend:
            return
        penalties = runner.penalties
        if now - lease.granted < _LEAST_PATIENCE or not penalties.went_unanswered(lease.granted):
            return
        peers = (each.penalties for each in self.pool.holders.get(runner.model, ()))
        if any(each.last_success > penalties.unanswered_since for each in peers):
            penalties.is_hung = True
            penalties.avoid(constraints.options, now)

    def overtaken(self, lease: Lease, winner: Usage, now: float) -> None:
        if lease.runner:
            learn_from_defeat(lease.runner.speed, lease, winner, now)

    def abandoned_while_ahead(self, lease: Lease) -> None:
        if lease.runner:
            lease.runner.slots.trial_gave_no_sign()

    def revoke(self, lease: Lease, now: float) -> None:
        """Releases a lease that was never used, because another replica got there first."""
        if lease.runner and lease.cached_size:
            lease.runner.caches.leave(lease.demand.prompt, lease.runner.slots.count, now)
        self.release(lease, now)

    def release(self, lease: Lease, now: float, usage: Usage | None = None) -> None:
        """`usage` is given if the reply was complete."""
        backend, runner = lease.backend, lease.runner
        del backend.leases[lease]
        if runner is None:
            return
        del runner.leases[lease]
        lease.holder = None
        self._copies.discard(lease)
        self._low_leases -= lease.demand.priority is Priority.LOW
        runner.slots.stream_ended()
        backend.answer_tokens += usage.answer_tokens if usage else lease.chunks_received
        # In each of these cases it may have kept other models waiting too.
        is_limited = backend.health.slow_start_limit or self.swaps.may_hold_back(now)
        freed = self.queues.keys() if is_limited or lease.is_copy else self._held_back
        if usage:
            self._learn(runner, lease, usage, now)
        if self._observer:
            self._observer.changed()
            if usage:
                self._observer.finished(lease, usage, now)
        ahead = [each for each in runner.leases if each.is_ahead]
        if ahead and len(runner.leases) - len(ahead) < runner.slots.count:
            ahead[0].is_ahead, ahead[0].started = False, now
        self._dispatch(runner.model, now)
        if freed:
            self._dispatch_each(freed - {runner.model}, now)

    # What other replicas reported

    def load_shared(
        self,
        in_flight: Mapping[str, int],
        held: Mapping[Runner, int],
        reserved: Mapping[Runner, int],
        wanted: Mapping[Runner, float],
        now: float,
    ) -> None:
        """Their requests, the slots that they hold or take next, and how urgently they wait."""
        self._urgent_elsewhere = [
            each for each, priority in wanted.items() if priority < Priority.LOW
        ]
        self._stop_copies(each.backend for each in wanted)
        for name, backend in self.pool.backends.items():
            backend.load_elsewhere = in_flight.get(name, 0)
        former, self._shared = self._shared, {*held, *reserved}
        for runner in former | self._shared:
            runner.held_elsewhere, runner.reserved = held.get(runner, 0), reserved.get(runner, 0)
        self.dispatch_all(now)

    def slots_shared(self, runner: Runner, count: int) -> None:
        runner.slots.saw_at_once(count)

    def finished_elsewhere(
        self, runner: Runner, options: LoadOptions, prompt: Prompt, span: Span | None, now: float
    ) -> None:
        if runner.backend.memory.use(runner.model, runner.info.size, runner.heeds(options), now):
            runner.caches.clear()
        runner.caches.take(prompt)
        runner.caches.leave(prompt, runner.slots.count, now)
        if span:
            runner.slots.saw_span(span)

    def _learn(self, runner: Runner, lease: Lease, usage: Usage, now: float) -> None:
        runner.backend.health.succeeded(now)
        runner.penalties.succeeded(lease.demand.constraints.options, now)
        runner.loads += lease.is_cold
        runner.cache_hits += bool(lease.cached_size)
        if lease.is_ahead and runner.held_elsewhere and usage.answer_seconds:
            # Nobody here saw the other replica's request end, so go by the reply's timings.
            lease.started = now - usage.prompt_seconds - usage.answer_seconds - usage.load_seconds
        runner.slots.learn(lease, usage, now, is_shared=self._observer is not None)
        learn_speed(runner.speed, runner.fleet_speed, lease, usage, now)
        prompt, slots = lease.demand.prompt, runner.slots.count
        if usage.cached_tokens is not None and not lease.is_cold:
            found = cached_size(lease, usage)
            runner.caches.correct(lease.cached_size, lease.newer_caches, found, prompt.size, slots)
        runner.caches.leave(prompt, slots, now)
        runner.backend.memory.answered(runner.model, now)
        self._hedges.earn()
        if runner.model in self.queues and runner.slots.begin_probe():
            self.probing.add(runner)
            self._probes_due.append(runner)

    def _preempt_for_unqueued(self, now: float) -> None:
        """For requests that wait inside a server, or on another replica."""
        for backend in self.pool.backends.values():
            for lease in backend.leases:
                self._displace(blockers(lease, now))
        for runner in self._urgent_elsewhere:
            if now - runner.displaced_at > PATIENCE and (leases := victims([runner], 0, now)):
                runner.displaced_at = now  # that replica's wish stays on record for a moment
                self._displace(leases)

    def _hurry(self, lease: Lease, runner: Runner, now: float) -> None:
        if not lease.holder or not self._hedges.spend():
            return
        lease.has_been_hurried = True
        if lease.demand.streams:
            if lease.runner and lease.chunks_received > 1:
                seconds = now - lease.first_byte_at
                lease.runner.speed.per_token.add(seconds, lease.chunks_received - 1)
                lease.runner.speed.measured_at = now
            self._displace([lease], is_too_slow=True)
            return
        copy = self._grant(runner, lease.demand, "hedge", now)
        copy.is_copy = True
        self._copies.add(copy)
        lease.holder.race(copy)

    def _end_probe(self, runner: Runner, now: float) -> None:
        self.probing.discard(runner)
        self._dispatch(runner.model, now)
