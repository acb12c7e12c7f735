"""One model on one backend, and the leases that hold its slots."""

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING

from app.ollama.inventory import ModelInfo
from app.ollama.requests import LoadOptions
from app.scheduling.caches import PromptCaches
from app.scheduling.demand import Demand
from app.scheduling.health import FAILURES_TO_EJECT
from app.scheduling.slots import Slots, SlotSource
from app.scheduling.speed import SpeedStats

if TYPE_CHECKING:
    from app.scheduling.backend import Backend

COOL_DOWN = 1.0
_FIRST_AVOIDANCE = 15.0
_LONGEST_AVOIDANCE = 300.0
_USUAL_OVERHEAD = 0.05
_WORTHWHILE_GAIN = 0.1


@dataclass(slots=True, eq=False)
class Lease:
    """The right to send one request to a backend, held until its reply has ended."""

    backend: "Backend"
    runner: "Runner | None"
    """None if it takes no slot."""
    demand: Demand
    why: str
    granted: float
    started: float = 0
    """When it is thought to have got a slot: at the grant, unless it was sent ahead."""
    is_ahead: bool = False
    """It is beyond the known slots, and may be waiting inside Ollama."""
    tested_slot_count: int = 0
    """If it was sent ahead, the slot count that it tested."""
    is_cold: bool = False
    cached_size: int = 0
    load_elsewhere: int = 0
    """What other replicas were known to have on the backend when it was chosen."""
    first_byte_at: float = 0
    chunks_received: int = 0
    """Reads that brought a fresh token, rather than a backlog of them."""


class Runner:
    def __init__(self, backend: "Backend", model: str, info: ModelInfo, fleet_speed: SpeedStats):
        self.backend = backend
        self.model = model
        self.info = info
        self.leases: dict[Lease, None] = {}
        self.held_elsewhere = 0
        self.reserved = 0
        """Slots that other replicas hold, and slots that it is their turn to take."""
        self.slots = Slots(backend.settings.slots)
        self.caches = PromptCaches()
        self.speed = SpeedStats()
        self.fleet_speed = fleet_speed
        self.credit = 0.0
        """How far behind its share it is, under `weighted`."""
        self.is_probing = False
        self.stream_baseline: dict[Lease, int] = {}
        self.last_sent_ahead = -1.0
        self.last_success = -1.0
        self.pending_failures = 0
        """Failures here whose calls are still being tried elsewhere."""
        self.avoided_until = 0.0
        self._cool_until = 0.0
        self._avoided_options = LoadOptions()
        self._avoidances = 0
        self.loads = 0
        self.cache_hits = 0

    @property
    def in_flight(self) -> int:
        return len(self.leases) + self.held_elsewhere

    @property
    def has_room(self) -> bool:
        return (
            len(self.leases) + self.held_elsewhere + self.reserved < self.slots.count
            and self._is_admitting
        )

    def can_go_ahead(self, now: float) -> bool:
        """Whether to send one request more than there are slots."""
        source = self.slots.source
        if self.in_flight + self.reserved != self.slots.count or not self._is_admitting:
            return False
        if source is not SlotSource.LEARNED:
            return source is not SlotSource.CONFIGURED
        # Ollama's work before the slot then overlaps another request's. Behind a long answer
        # that gains next to nothing, and strands a request that another backend could take.
        short = (self.speed.overhead.value or _USUAL_OVERHEAD) / _WORTHWHILE_GAIN
        running_for = now - next(reversed(self.leases)).started if self.leases else 0
        return max(self.speed.slot_time.value, running_for) < short

    @property
    def needed_to_fill(self) -> int:
        """How many in flight would keep every slot busy, given Ollama's work before the slot."""
        speed, count = self.speed, self.slots.count
        extra = speed.overhead.value / speed.slot_time.value if speed.slot_time.value else 0
        return count + ceil(count * min(extra, 1))

    @property
    def _is_admitting(self) -> bool:
        slow_start_limit = self.backend.health.slow_start_limit
        return not self.is_probing and (
            slow_start_limit is None or len(self.backend.leases) < slow_start_limit
        )

    def is_penalized(self, options: LoadOptions, now: float) -> bool:
        """Whether to use it only when there is no other."""
        if now < self.backend.health.ejected_until or self.pending_failures >= FAILURES_TO_EJECT:
            return True
        if now < self._cool_until:
            return True
        # One client's huge context must not keep everyone else off the model.
        return now < self.avoided_until and self._avoided_options in (options, LoadOptions())

    def cool_down(self, now: float) -> None:
        """One that refuses at once always looks free, and would use up the retry budget."""
        self._cool_until = now + COOL_DOWN

    def avoid(self, options: LoadOptions, now: float) -> None:
        if now >= self.avoided_until:
            length = min(_FIRST_AVOIDANCE * 2**self._avoidances, _LONGEST_AVOIDANCE)
            self.avoided_until, self._avoided_options = now + length, options
            self._avoidances = min(self._avoidances + 1, 10)

    def succeeded(self, options: LoadOptions, now: float) -> None:
        self.last_success = now
        if self._avoidances and options == self._avoided_options:
            self.avoided_until, self._avoidances = 0, 0

    def forget(self) -> None:
        self.slots = Slots(self.backend.settings.slots)
        self.caches.clear()
