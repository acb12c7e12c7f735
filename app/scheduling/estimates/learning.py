"""Keeps the estimates current. They learn only from requests that were really sent."""

from collections.abc import Callable, Collection

from app.protocol.faults import Fault
from app.protocol.prompts import Prompt
from app.protocol.replies import Usage
from app.protocol.requests import LoadOptions
from app.scheduling.estimates import forecast
from app.scheduling.estimates.slots import Span
from app.scheduling.estimates.speed import learn_speed
from app.scheduling.state import Backend, Lease, Runner

_AS_LONG_AGAIN = 2
"""Work that was stopped unfinished is taken to have been half done."""


class Estimates:
    def __init__(self, wake: Callable[[float], None]):
        self._wake = wake
        self.on_slot_test: Callable[[Runner], None] = lambda runner: None
        """Counts its slots with test requests, and then calls `slots_tested`."""

    def request_sent(self, lease: Lease, now: float) -> None:
        if lease.demand.unloads and (model := lease.demand.constraints.model):
            self.unloading(lease.backend, model)
        if not (runner := lease.runner):
            return
        options, evicts = runner.heeds(lease.demand.constraints.options), not lease.shares_backend
        lease.is_cold = runner.backend.memory.use(
            runner.model, runner.info.size, options, now, evicts
        )
        if lease.is_cold:
            runner.caches.clear()
        runner.fleet_speed.was_called(now)
        prompt = lease.demand.prompt
        lease.cached_size, lease.ram_needed = runner.caches.take(prompt, runner.slots.count)

    def answered(
        self, lease: Lease, runner: Runner, usage: Usage, is_shared: bool, now: float
    ) -> None:
        options = None if runner.leases else runner.heeds(lease.demand.constraints.options)
        runner.backend.memory.answered(runner.model, now, options)
        if lease.is_cold:
            wishes = {
                (e.demand.unloads, e.demand.constraints.options) for e in (lease, *runner.leases)
            }
            if wishes == {(False, lease.demand.constraints.options)}:
                runner.backend.memory.leaving.discard(runner.model)
        if usage.prompt_tokens and lease.demand.prompt.size and not lease.demand.is_partial:
            runner.fleet_speed.tokens_per_character.add(
                usage.prompt_tokens, lease.demand.prompt.size
            )
        runner.loads += lease.is_cold
        if lease.queued_upstream and runner.held_elsewhere and usage.answer_seconds:
            # Nobody here saw the other replica's request end, so go by the reply's timings.
            lease.started = now - usage.prompt_seconds - usage.answer_seconds - usage.load_seconds
        runner.slots.learn(lease, usage, now, is_shared)
        prompt = lease.demand.prompt
        found = learn_speed(runner.speed, runner.fleet_speed, lease, usage, now)
        if found is not None and not lease.is_cold:
            runner.caches.correct(lease.cached_size, lease.ram_needed, found, prompt.size)
        runner.cache_hits += bool(lease.cached_size) and found != 0
        runner.caches.leave(prompt, runner.slots.count, now)

    def answered_elsewhere(
        self, runner: Runner, options: LoadOptions, prompt: Prompt, span: Span | None, now: float
    ) -> None:
        if runner.backend.memory.use(runner.model, runner.info.size, runner.heeds(options), now):
            runner.caches.clear()
        runner.caches.take(prompt, runner.slots.count)
        runner.caches.leave(prompt, runner.slots.count, now)
        if span:
            runner.slots.saw_span(span)

    def was_too_slow(self, lease: Lease, now: float, winner: Usage | None = None) -> None:
        """A backend whose every request is hedged or moved would otherwise never be measured."""
        if not (runner := lease.runner) or lease.queued_upstream:
            return
        speed, generates = runner.speed, lease.demand.generates
        if lease.chunks_received > 1:
            speed.per_token.add(now - lease.first_byte_at, lease.chunks_received - 1)
        elif lease.demand.streams and not (lease.first_byte_at or lease.is_cold):
            unread = lease.demand.prompt.size - lease.cached_size
            if (elapsed := now - lease.started) > unread * speed.per_character.value:
                speed.per_character.add(_AS_LONG_AGAIN * elapsed, unread)
        elif winner and not speed.is_known(generates):
            work = winner.answer_tokens if generates else lease.demand.prompt.size
            (speed.per_token if generates else speed.per_character).add(now - lease.started, work)
        elif lease.is_cold and runner.model not in runner.backend.loaded:
            # Hanging up abandons the load, so each further try would end as this one did.
            speed.load.add(max(_AS_LONG_AGAIN * (now - lease.started), forecast.load_time(runner)))
        else:
            return
        speed.measured_at = now

    def attempt_failed(self, lease: Lease, fault: Fault, now: float) -> None:
        if lease.runner and fault is Fault.TOO_LONG:
            lease.runner.context.ran(lease.granted, now)
        elif lease.runner and fault is Fault.CROWDED:
            lease.runner.context.is_shared = True

    def context_remembered(self, runner: Runner, length: int, now: float) -> None:
        runner.context.remembered(length, now)

    def template_measured(self, runner: Runner, tokens: int) -> None:
        runner.context.unforeseen = max(runner.context.unforeseen, tokens)

    def abandoned_upstream(self, lease: Lease) -> None:
        if lease.runner:
            lease.runner.slots.probe_gave_no_sign()

    def work_chosen(self, lease: Lease, size: int) -> None:
        """For a piece of a split call, whose size depends on the backend that it gets."""
        lease.demand.prompt = Prompt(size)

    def unloading(self, backend: Backend, model: str) -> None:
        """So that its going is not taken for an eviction."""
        backend.memory.leaving.add(model)

    def preloaded(self, runner: Runner, now: float) -> None:
        runner.backend.memory.use(runner.model, runner.info.size, LoadOptions(), now, evicts=False)
        runner.backend.memory.answered(runner.model, now)

    def caches_saved(self, runner: Runner, prefix_hashes: Collection[int]) -> None:
        runner.caches.on_disk = frozenset(prefix_hashes)

    def slots_shared(self, runner: Runner, count: int) -> None:
        runner.slots.saw_at_once(count)

    def slots_tested(
        self, runner: Runner, at_least: int | None, is_exact: bool, now: float
    ) -> None:
        """None if it never fell idle, and the test is put off."""
        runner.slots.tested(at_least, is_exact)
        if at_least:
            runner.caches.clear()
        self._wake(now)
