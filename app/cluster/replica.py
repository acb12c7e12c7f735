"""Joins one Corral to the cluster."""

from app.cluster.conversations import ClusterStore
from app.cluster.limiter import DistributedLimiter
from app.cluster.observations import SharedObservations
from app.cluster.slots import SharedSlots
from app.cluster.stops import SharedStops
from app.cluster.sync import ClusterSync
from app.protocol.replies import Usage
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease


class Replica:
    """The parts that share state with other replicas. It observes the scheduler."""

    def __init__(self, url: str, scheduler: Scheduler):
        self.sync = ClusterSync(url)
        self.slots = SharedSlots(self.sync, scheduler)
        self.limiter = DistributedLimiter(self.sync)
        self.store = ClusterStore(url, self.limiter.hold_turn)
        self.stops = SharedStops(self.sync)
        self._observations = SharedObservations(self.sync, scheduler)
        self.sync.join(self._observations, self.slots, self.limiter, self.stops)
        scheduler.subscribe(self)

    def changed(self) -> None:
        self.sync.notify()

    def finished(self, lease: Lease, usage: Usage, now: float) -> None:
        self._observations.publish(lease, usage, now)
