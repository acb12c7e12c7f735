"""Shares what a replica finds out: warm caches, slot counts, and drain flags."""

from time import monotonic
from typing import NamedTuple
from weakref import WeakKeyDictionary

from app.cluster.messages import Finished, ReplicaState
from app.cluster.slots import key_of, runner_at
from app.cluster.sync import ClusterSync
from app.ollama.prompts import Prompt
from app.ollama.replies import Usage
from app.ollama.requests import LoadOptions
from app.scheduling.backend import Backend
from app.scheduling.pool import BackendPool
from app.scheduling.runner import Lease, Runner
from app.scheduling.slots import Slots, SlotSource, Span

_PREFIXES_SENT = 8


class _Found(NamedTuple):
    slots: Slots
    most: int
    when: float


class SharedObservations:
    def __init__(self, sync: ClusterSync, pool: BackendPool):
        self._sync = sync
        self._pool = pool
        self._found: dict[Runner, _Found] = {}
        self._draining: WeakKeyDictionary[Backend, bool] = WeakKeyDictionary()
        """Each flag as it was last seen, to tell when an admin has changed it here."""
        sync.on_finished = self._learn_from

    def tell(self, lease: Lease, usage: Usage, now: float) -> None:
        sync, runner, prompt = self._sync, lease.runner, lease.demand.prompt
        if runner is None or sync.problem:
            return
        span = None
        if runner.slots.source is not SlotSource.CONFIGURED:
            span = Span.of(usage, lease.granted, now)
        if (
            span and runner.last_sent_ahead < lease.granted
        ):  # another replica's trial may overlap it
            runner.slots.saw_span(span)
        # The clocks are compared over a round trip, so the span is shrunk by that much.
        shared = span and (
            span.start + sync.clock_offset + sync.clock_error,
            span.end + sync.clock_offset,
        )
        options, prefixes = (
            lease.demand.constraints.options,
            [*prompt.prefixes.items()][-_PREFIXES_SENT:],
        )
        sync.finished.append(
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
        for name, backend in self._pool.backends.items():
            backend.is_draining = self._draining[backend] = sync.drains.get(
                name, name in sync.draining
            )
        for other in sync.others.values():
            for key, (count, when) in other.slots.items():
                if runner := runner_at(self._pool, key):
                    found = self._note_slots(runner)
                    # A count from before this replica saw the model unloaded may be out of date.
                    if count > found.most and (found.most > 1 or when > found.when):
                        runner.slots.saw_at_once(count)
                        self._found[runner] = _Found(runner.slots, runner.slots.count, when)

    def _note_slots(self, runner: Runner) -> _Found:
        found = self._found.setdefault(runner, _Found(runner.slots, 1, 0))
        if found.slots is not runner.slots or found.most != runner.slots.count:
            found = self._found[runner] = _Found(runner.slots, runner.slots.count, self._sync.now())
        return found

    def _note_drains(self) -> None:
        for name, backend in self._pool.backends.items():
            if backend.is_draining != self._draining.get(backend, False):
                self._sync.drains[name] = self._draining[backend] = backend.is_draining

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
        if runner.backend.memory.use(runner.model, runner.info.size, options, now):
            runner.caches.clear()
        runner.caches.take(prompt)
        runner.caches.leave(prompt, runner.slots.count, now)
        if finished.span:
            start, end = (time - sync.clock_offset for time in finished.span)
            if start < end - sync.clock_error:
                runner.slots.saw_span(Span(start, end - sync.clock_error))
