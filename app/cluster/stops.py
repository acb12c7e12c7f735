"""Keeps a model that was stopped through one replica from being loaded again by another."""

from app.cluster.messages import ReplicaState
from app.cluster.slots import key_of
from app.cluster.sync import ClusterSync
from app.features.sync.keep_loaded import Stops
from app.scheduling.state import Runner


class SharedStops(Stops):
    def __init__(self, sync: ClusterSync):
        super().__init__()
        self._sync = sync

    def add(self, runners: list[Runner]) -> None:
        super().add(runners)
        self._sync.notify()

    def __contains__(self, runner: Runner) -> bool:
        return super().__contains__(runner) or _key(runner) in self._sync.held_elsewhere()

    def describe(self, state: ReplicaState) -> None:
        state.held |= dict.fromkeys(map(_key, filter(super().__contains__, self._up_since)), 1)

    def react(self) -> None:
        """The others' stops are looked up before each load."""


def _key(runner: Runner) -> str:
    return f"stopped:{key_of(runner)}"
