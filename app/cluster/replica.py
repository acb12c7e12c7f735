"""Joins one Corral to the cluster."""

from app.cluster.conversations import ClusterStore
from app.cluster.hub import Hub
from app.cluster.knowledge import SharedKnowledge
from app.cluster.permits import Permits
from app.cluster.slots import SharedSlots
from app.ollama.replies import Usage
from app.scheduling.runner import Lease
from app.scheduling.scheduler import Scheduler


class Replica:
    """It is the scheduler's observer."""

    def __init__(self, url: str, scheduler: Scheduler):
        self.hub = Hub(url)
        self.slots = SharedSlots(self.hub, scheduler)
        self.permits = Permits(self.hub)
        self.store = ClusterStore(url, self.permits.hold_turn)
        self._knowledge = SharedKnowledge(self.hub, scheduler.pool)
        self.hub.participants += [self._knowledge, self.slots, self.permits]
        scheduler.observer = self

    def changed(self) -> None:
        self.hub.notify()

    def finished(self, lease: Lease, usage: Usage, now: float) -> None:
        self._knowledge.tell(lease, usage, now)
