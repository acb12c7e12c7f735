"""Shares what a replica finds out: warm caches, slot counts, and drain flags."""

from time import monotonic
from typing import NamedTuple
from weakref import WeakKeyDictionary

from app.cluster.messages import Finished, ReplicaState
from app.cluster.slots import key_of, runner_at
from app.cluster.sync import ClusterSync
from app.protocol.prompts import Prompt
from app.protocol.replies import Usage
from app.protocol.requests import LoadOptions
from app.scheduling.estimates.slots import SlotSource, Span
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Lease, Runner

_PREFIXES_SENT = 8


class _Found(NamedTuple):
    """A slot count, and when on the store's clock it was first seen."""

    resets: int
    most: int
    when: float


class SharedObservations:
    def __init__(self, sync: ClusterSync, scheduler: Scheduler):
        self._sync = sync
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._found: dict[Runner, _Found] = {}
        self._draining: WeakKeyDictionary[Backend, bool] = WeakKeyDictionary()
        """Each flag as it was last seen, to tell when an admin has changed it here."""
        self._discovered: set[str] = set()
        """The backends from DNS that have been drained."""
        sync.subscribe_to_finished(self._learn_from)

    def publish(self, lease: Lease, usage: Usage, now: float) -> None:
        sync, runner, prompt = self._sync, lease.runner, lease.demand.prompt
        if runner is None or sync.problem:
            return
        span = None
        if runner.slots.source is not SlotSource.CONFIGURED:
            span = Span.of(usage, lease.granted, now)
        # The clocks are compared over a round trip, so the span is shrunk by that much.
        shared = span and (
            span.start + sync.clock_offset + sync.clock_error,
            span.end + sync.clock_offset,
        )
        options = lease.demand.constraints.options
        prefixes = [*prompt.prefixes.items()][-_PREFIXES_SENT:]
        sync.publish_finished(
            Finished(
                key_of(runner),
                options.num_ctx,
                [*options.others],
                prompt.size,
                prefixes,
                prompt.is_dialogue,
                shared,
                [*prompt.prefix_hashes],
            )
        )

    def describe(self, state: ReplicaState) -> None:
        self._note_drains()
        for name, backend in self._pool.backends.items():
            if backend.is_draining and backend.settings.discover:
                self._discovered.add(name)
                state.held[f"drained:{name}"] = 1
        for runner in {lease.runner for b in self._pool.backends.values() for lease in b.leases}:
            if runner:
                self._note_slots(runner)
        for runner in list(self._found):
            found = self._note_slots(runner)
            if runner_at(self._pool, key_of(runner)) is not runner:
                del self._found[runner]
            elif found.most > 1 and runner.slots.source is not SlotSource.CONFIGURED:
                state.slots[key_of(runner)] = (found.most, found.when)

    def react(self) -> None:
        sync = self._sync
        self._note_drains()
        self._undrain_departed()
        for name, backend in self._pool.backends.items():
            self._draining[backend] = is_draining = sync.drains.get(name, name in sync.draining)
            if is_draining != backend.is_draining:
                self._scheduler.set_draining(backend, is_draining, monotonic())
        for other in sync.others.values():
            for key, (count, when) in other.slots.items():
                if runner := runner_at(self._pool, key):
                    found = self._note_slots(runner)
                    # A count from before this replica saw the model unloaded may be out of date.
                    if count > found.most and (found.most > 1 or when > found.when):
                        self._scheduler.estimates.slots_shared(runner, count)
                        self._found[runner] = _Found(runner.slots.resets, runner.slots.count, when)

    def _note_slots(self, runner: Runner) -> _Found:
        found = self._found.setdefault(runner, _Found(runner.slots.resets, 1, 0))
        if found.resets != runner.slots.resets or found.most != runner.slots.count:
            found = _Found(runner.slots.resets, runner.slots.count, self._sync.now())
            self._found[runner] = found
        return found

    def _note_drains(self) -> None:
        for name, backend in self._pool.backends.items():
            if backend.is_draining != self._draining.get(backend, False):
                self._sync.drains[name] = self._draining[backend] = backend.is_draining

    def _undrain_departed(self) -> None:
        """Once no replica has its address, since another machine may get it."""
        for name in self._discovered.difference(self._pool.backends):
            if not (self._sync.problem or self._sync.held_elsewhere()[f"drained:{name}"]):
                self._discovered.remove(name)
                self._sync.drains[name] = False

    def _learn_from(self, finished: Finished) -> None:
        if (runner := runner_at(self._pool, finished.runner)) is None:
            return
        now, sync = monotonic(), self._sync
        options = LoadOptions(finished.num_ctx, tuple(finished.other_options))
        prompt = Prompt(
            finished.size,
            dict(finished.prefixes),
            tuple(finished.prefix_hashes),
            finished.is_dialogue,
        )
        span = None
        if finished.span:
            start, end = (time - sync.clock_offset for time in finished.span)
            span = Span(start, end - sync.clock_error) if start < end - sync.clock_error else None
        self._scheduler.estimates.answered_elsewhere(runner, options, prompt, span, now)
