"""Backends, their runners, and the leases on them. All three refer to each other."""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from app.ollama.inventory import ModelInfo
from app.ollama.names import matches
from app.ollama.requests import LoadOptions
from app.scheduling.caches import PromptCaches
from app.scheduling.health import Health, Penalties
from app.scheduling.memory import LoadedModels
from app.scheduling.slots import SlotLearner, SlotSource
from app.scheduling.speed import SpeedStats
from app.scheduling.timeline import Timeline
from app.settings import BackendSettings

_USUAL_OVERHEAD = 0.05
_WORTHWHILE_GAIN = 0.1


@dataclass(slots=True, eq=False, kw_only=True)
class Lease(Timeline):
    """The right to send one request to a backend, held until its reply has ended."""

    backend: "Backend"
    runner: "Runner | None"
    """None if it takes no slot."""
    why: str
    load_elsewhere: int = 0
    """What other replicas were known to have on the backend when it was chosen."""


class Backend:
    """One server."""

    def __init__(self, settings: BackendSettings, copies_loaded: Counter[str]):
        self.settings = settings
        self.name = settings.name
        self.health = Health()
        self.is_draining = False
        self.version = ""
        self.installed: dict[str, ModelInfo] | None = None
        """None until it has answered once. It is kept while the backend is down."""
        self.loaded: dict[str, ModelInfo] = {}
        self.memory = LoadedModels(copies_loaded)
        self.runners: dict[str, Runner] = {}
        """One for each installed model that it may serve."""
        self.leases: dict[Lease, None] = {}
        """The requests in flight. Load is their number, so there is no count to get wrong."""
        self.load_elsewhere = 0
        self.last_response_at = 0.0
        self.last_turn = 0
        self.missing_routes: set[str] = set()
        self.answer_tokens = 0

    @property
    def in_flight(self) -> int:
        """Other replicas' requests included."""
        return len(self.leases) + self.load_elsewhere

    def may_serve(self, model: str) -> bool:
        return matches(model, self.settings.models)

    def update_loaded(self, listing: dict[str, ModelInfo], asked: float) -> None:
        # A restart between two probes shows only as models that are no longer loaded.
        for model in self.loaded.keys() - listing.keys():
            if runner := self.runners.get(model):
                runner.reset()
        self.loaded = listing
        busy = {lease.demand.constraints.model or "" for lease in self.leases}
        is_loading = any(lease.is_cold and not lease.first_byte_at for lease in self.leases)
        self.memory.correct(listing, self.installed or {}, busy, is_loading, asked)

    def reset(self) -> None:
        """It may have restarted, with other settings and nothing loaded."""
        self.loaded = {}
        self.missing_routes.clear()
        self.memory.clear()
        for runner in self.runners.values():
            runner.reset()


class Runner:
    """One model on one backend."""

    def __init__(self, backend: Backend, model: str, info: ModelInfo, fleet_speed: SpeedStats):
        self.backend = backend
        self.model = model
        self.info = info
        self.leases: dict[Lease, None] = {}
        self.held_elsewhere = 0
        """Slots that other replicas hold."""
        self.reserved = 0
        """Slots that it is other replicas' turn to take."""
        self.slots = SlotLearner(backend.settings.slots)
        self.caches = PromptCaches()
        self.penalties = Penalties()
        self.speed = SpeedStats()
        self.fleet_speed = fleet_speed
        self.credit = 0.0
        """How far behind its share it is, under `weighted`."""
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
        taken = len(self.leases) + self.held_elsewhere + self.reserved
        if taken != self.slots.count or not self._is_admitting:
            return False
        source = self.slots.source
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
        limit = self.backend.health.slow_start_limit
        return not self.slots.is_probing and (
            limit is None or sum(bool(lease.runner) for lease in self.backend.leases) < limit
        )

    def heeds(self, options: LoadOptions) -> LoadOptions:
        """Those of the options that would make it reload."""
        return (
            options.as_heeded_by(self.backend.version, self.info.engine)
            if any(options)
            else options
        )

    def is_loaded_for(self, options: LoadOptions) -> bool:
        return self.backend.memory.holds(self.model, self.heeds(options))

    def is_penalized(self, options: LoadOptions, now: float) -> bool:
        """Whether to use it only when there is no other."""
        return now < self.backend.health.ejected_until or self.penalties.apply_to(options, now)

    def reset(self) -> None:
        self.slots.reset(self.backend.settings.slots)
        self.caches.clear()
