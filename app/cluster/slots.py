"""Shares the scheduler's counts: confirms its leases, and tells it of the other replicas'."""

import asyncio
from collections import Counter
from math import inf
from time import monotonic

from app.cluster.messages import Claim, ReplicaState
from app.cluster.sync import GRANTED, HEARTBEAT, ClusterSync
from app.scheduling.pool import BackendPool
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease, Runner

Rank = tuple[float, float]

_WANTS_LAST = 3 * HEARTBEAT
"""No slot is left idle for a replica that has been silent this long."""
_AGEING = 60.0
"""Between replicas a lane ages by time alone, since it cannot count the others' turns."""
_NOT_WAITING = (inf, inf)


def key_of(runner: Runner) -> str:
    return f"slot:{runner.model}|{runner.backend.name}"


def runner_at(pool: BackendPool, key: str) -> Runner | None:
    kind, _, place = key.partition(":")
    model, _, name = place.partition("|")
    backend = pool.backends.get(name) if kind == "slot" else None
    return backend.runners.get(model) if backend else None


class SharedSlots:
    """Replicas take turns: each leaves one slot free for every other that ranks before it."""

    def __init__(self, sync: ClusterSync, scheduler: Scheduler):
        self._sync = sync
        self._scheduler = scheduler
        self._confirmed: set[Lease] = set()
        self._served: dict[str, float] = {}
        """For each model with calls queued, when this replica last got a slot or began to wait."""
        self._wants: dict[str, Rank] = {}

    async def confirm(self, lease: Lease) -> bool:
        if (runner := lease.runner) is None:
            return True
        verdict = asyncio.get_running_loop().create_future()

        def take(decision: int | None) -> None:
            if is_ours := decision in (GRANTED, None):
                self._confirmed.add(lease)
                self._served[runner.model] = self._sync.now()
                self._sync.notify()  # its rank has changed
            if not verdict.done():
                verdict.set_result(is_ours)

        backend = runner.backend
        claim = Claim(
            key_of(runner), lease.limit, backend=backend.name, load_seen=lease.load_elsewhere
        )
        self._sync.claim(claim, take)
        return bool(await verdict)

    def describe(self, state: ReplicaState) -> None:
        self._confirmed = {lease for lease in self._confirmed if lease in lease.backend.leases}
        held = Counter(f"backend:{lease.backend.name}" for lease in self._confirmed)
        for backend in self._scheduler.pool.backends.values():  # a drain waits for pulls too
            if unslotted := sum(lease.runner is None for lease in backend.leases):
                held[f"backend:{backend.name}"] += unslotted
        held.update(key_of(lease.runner) for lease in self._confirmed if lease.runner)
        state.held |= held
        state.wants = self._wants = self._current_wants()
        state.probing = self._under_test()

    def _under_test(self) -> dict[str, bool]:
        busy = (each for each in self._scheduler.pool.backends.values() if each.in_flight)
        runners = (each for backend in busy for each in backend.runners.values())
        return {key_of(each): True for each in runners if each.slots.is_being_tested}

    def react(self) -> None:
        sync, pool = self._sync, self._scheduler.pool
        held, reserved = sync.held_elsewhere(), Counter[str]()
        wanted: dict[Runner, float] = {}
        for other in sync.others.values():
            if sync.now() - other.at < _WANTS_LAST:
                reserved.update(
                    key for key, rank in other.wants.items() if self._is_behind(key, rank, other)
                )
                reserved.update(dict.fromkeys(other.probing, 10**6))
                for key, (priority, _) in other.wants.items():
                    if runner := runner_at(pool, key):
                        wanted[runner] = min(priority, wanted.get(runner, priority))

        def by_runner(counts: Counter[str]) -> dict[Runner, int]:
            return {runner: n for key, n in counts.items() if (runner := runner_at(pool, key))}

        in_flight = {name: held[f"backend:{name}"] for name in pool.backends}
        self._scheduler.load_shared(
            in_flight, by_runner(held), by_runner(reserved), wanted, monotonic()
        )
        if self._current_wants() != self._wants:
            sync.notify()

    def _is_behind(self, key: str, rank: Rank, other: ReplicaState) -> bool:
        return (rank, other.replica) < (self._wants.get(key, _NOT_WAITING), self._sync.replica)

    def _current_wants(self) -> dict[str, Rank]:
        scheduler, now = self._scheduler, monotonic()
        self._served = {
            model: self._served.get(model) or self._sync.now() for model in scheduler.queues
        }
        wants: dict[str, Rank] = {}
        for model, queue in scheduler.queues.items():
            for lane in queue.lanes.values():
                # Rounded, because the store's JSON keeps only 14 digits.
                urgency = lane.priority - (now - lane.served) // _AGEING
                rank = (urgency, round(self._served[model], 3))
                for runner in scheduler.pool.candidates(lane.constraints, now):
                    if not runner.has_room:  # it does not want one that it passes up
                        wants[key_of(runner)] = min(rank, wants.get(key_of(runner), rank))
        return wants
