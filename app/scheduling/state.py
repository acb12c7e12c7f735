"""Backends, their runners, and the leases on them. All three refer to each other."""

from collections import Counter
from dataclasses import dataclass
from math import ceil
from typing import Literal, Protocol

from app.protocol.inventory import Listing, ModelInfo, is_at_least
from app.protocol.names import matches
from app.protocol.overflow import SMALLEST_CONTEXT
from app.protocol.requests import LoadOptions
from app.protocol.servers import ServerInfo
from app.scheduling.estimates.caches import PromptCaches
from app.scheduling.estimates.context import ContextLength
from app.scheduling.estimates.memory import LoadedModels
from app.scheduling.estimates.slots import SlotLearner, SlotSource
from app.scheduling.estimates.speed import SpeedStats
from app.scheduling.estimates.timeline import Timeline
from app.scheduling.health.state import BackendHealth, Penalties
from app.settings import BackendSettings

_USUAL_OVERHEAD = 0.05
_WORTHWHILE_GAIN = 0.1
_MARGIN = 1.25
"""Answers differ in length, so the average would leave a slot idle half of the time."""
_MOST_AHEAD_FOR_A_SLOT = 3

Stage = Literal["due", "under way"]
"""Of a pull, a copy or a delete of one model on one backend."""


class LeaseOwner(Protocol):
    """The call that holds a lease. None of these may block, or call the scheduler."""

    def can_stop(self, lease: "Lease") -> bool:
        """Whether it could start again, or go on, with no more than a delay for its client."""

    def stop(self, lease: "Lease", faster: "Runner | None" = None) -> None:
        """Release the lease and, unless it is a hedge, queue again, for `faster` if given."""

    def hedge(self, lease: "Lease") -> None:
        """Run the request on this lease as well, and keep the first answer."""


@dataclass(slots=True, eq=False, kw_only=True)
class Lease(Timeline):
    """The right to send one request to a backend, held until its reply has ended."""

    backend: "Backend"
    runner: "Runner | None"
    """None if it takes no slot."""
    why: str
    load_elsewhere: int = 0
    """What other replicas were known to have on the backend when it was chosen."""
    limit: int = 0
    """The most requests that its runner may have, counting this one."""
    build: str = ""
    share_lost: float | None = None
    """Of its seconds, beside the best runner's, if the strategy did not go by them."""
    owner: LeaseOwner | None = None
    is_hedge: bool = False
    was_hedged: bool = False
    has_aged: bool = False
    """It waited until it outranked more urgent calls, so they cannot pre-empt it."""
    is_stopping: bool = False


class Backend:
    """One server."""

    def __init__(self, settings: BackendSettings, copies_loaded: Counter[str]):
        self.settings = settings
        self.name = settings.name
        self.health = BackendHealth()
        self.is_draining = self.is_paused = self.is_falling_asleep = False
        self.out_since = 0.0
        """When it last went down, or began to drain or pause."""
        self.used_at = 0.0
        """When it last gave a slot back."""
        self.has_gpu = False
        self.server = ServerInfo()
        self.listed: Listing = {}
        self.installed: Listing | None = None
        """As listed, less what is temporary or deleted. None until it has answered once."""
        self.loaded: Listing = {}
        self.memory = LoadedModels(copies_loaded)
        self.runners: dict[str, Runner] = {}
        """One for each installed model that it may serve."""
        self.leases: dict[Lease, None] = {}
        """The requests in flight. Load is their number, so there is no count to get wrong."""
        self.load_elsewhere = 0
        self.last_response_at = 0.0
        self.last_turn = 0
        self.missing_routes: set[str] = set()
        self.changes: dict[str, Stage] = {}
        self.answer_tokens = 0

    @property
    def in_flight(self) -> int:
        """Other replicas' requests included."""
        return len(self.leases) + self.load_elsewhere

    @property
    def is_asleep(self) -> bool:
        is_down = self.health.was_probed and not self.health.is_reachable
        return is_down and self.settings.wake is not None

    @property
    def is_up_or_asleep(self) -> bool:
        return self.health.is_reachable or self.is_asleep

    @property
    def is_withdrawn(self) -> bool:
        """It takes no new work, whether it is up or not."""
        return self.is_draining or self.is_paused

    @property
    def slots(self) -> int | None:
        """For each model, if the operator or the server has said."""
        return self.settings.slots or self.server.slots

    def can_change(self, model: str) -> bool:
        """Whether Corral can pull, copy or delete this model there."""
        return self.server.is_ollama and model not in self.settings.renamed_keys

    def may_serve(self, model: str) -> bool:
        return matches(model, self.settings.models)

    def may_be_given(self, model: str) -> bool:
        return self.may_serve(model) and self.can_change(model)

    def update_loaded(self, listing: Listing, asked: float) -> None:
        # A restart between two probes shows only as models that are no longer loaded.
        for model in self.loaded.keys() - listing.keys():
            if runner := self.runners.get(model):
                runner.reset()
        if most := self.server.max_models:
            self.memory.max_resident_bytes, self.memory.min_overflow_bytes = most, most + 1
        arrived, self.loaded = listing.keys() - self.loaded.keys(), listing
        busy = {lease.demand.constraints.model or "" for lease in self.leases}
        is_loading = any(lease.is_cold and not lease.first_byte_at for lease in self.leases)
        for model, info in listing.items():
            self.has_gpu |= bool(info.is_on_gpu)
            if runner := self.runners.get(model):
                runner.was_listed(info, asked)
        for runner in filter(None, map(self.runners.get, self.memory.models - listing.keys())):
            if runner.context.has_run_before(asked):
                runner.was_not_listed(asked)
        if arrived or is_loading:
            self.memory.note_evictions(
                listing, self.installed or {}, busy if is_loading else (), asked
            )
        self.memory.correct(listing, self.installed or {}, busy, is_loading, asked)

    def reset(self) -> None:
        """It may have restarted, with other settings and nothing loaded."""
        self.loaded = {}
        self.missing_routes.clear()
        self.memory.clear()
        for runner in self.runners.values():
            runner.reset()
            runner.context.doubted_from, runner.context.is_shared = 0, False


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
        self.slots = SlotLearner(backend.slots)
        self.caches = PromptCaches()
        self.context = ContextLength()
        self.is_stale = False
        """It missed a change to this model."""
        self.is_on_cpu = False
        self.preempted_at = 0.0
        self.penalties = Penalties()
        self.speed = SpeedStats()
        self.fleet_speed = fleet_speed
        self.credit = 0.0
        """How far behind its share it is, under `weighted`."""
        self.loads = 0
        self.cache_hits = 0
        self.reset()

    @property
    def in_flight(self) -> int:
        return len(self.leases) + self.held_elsewhere

    @property
    def build(self) -> str:
        return f"{self.info.digest} on {self.backend.server.generation}"

    @property
    def steady_build(self) -> str:
        """Empty while it is being changed, since a request might then get either version."""
        return "" if self.backend.changes.get(self.model) == "under way" else self.build

    @property
    def has_room(self) -> bool:
        taken = len(self.leases) + self.held_elsewhere + self.reserved
        return taken < self.slots.count and self._is_admitting

    def can_go_ahead(self, now: float) -> bool:
        """Whether to send it a request for which it has no free slot."""
        slots = self.slots
        ahead = len(self.leases) + self.held_elsewhere + self.reserved - slots.count
        if not 0 <= ahead < slots.count * _MOST_AHEAD_FOR_A_SLOT:
            return False
        if slots.source is SlotSource.CONFIGURED or not self._is_admitting:
            return False
        return (ahead == 0 and slots.wants_probe(self.leases)) or ahead < self.useful_ahead(now)

    def useful_ahead(self, now: float) -> int:
        """How many it takes to overlap the server's work before the slot with others' answers.

        Behind a long answer that gains next to nothing, and each stands before the next request.
        """
        overhead = self.speed.overhead.value or _USUAL_OVERHEAD
        slot_time = self.speed.slot_time.value
        if not slot_time or overhead < _WORTHWHILE_GAIN * slot_time:
            return 0
        running_for = now - next(reversed(self.leases)).started if self.leases else 0
        if overhead < _WORTHWHILE_GAIN * running_for:
            return 0
        for_each_slot = min(_MARGIN * overhead / slot_time, _MOST_AHEAD_FOR_A_SLOT)
        return ceil(self.slots.count * for_each_slot) if self.speed.overhead.value else 1

    @property
    def _is_admitting(self) -> bool:
        limit, most = self.backend.health.slow_start_limit, self.backend.server.max_models
        if (
            most
            and sum(bool(e.in_flight) for e in self.backend.runners.values() if e != self) >= most
        ):
            return False
        return not self.slots.is_being_tested and (
            limit is None or sum(bool(lease.runner) for lease in self.backend.leases) < limit
        )

    def heeds(self, options: LoadOptions) -> LoadOptions:
        """Those of the options that would make it reload."""
        if not any(options):
            return options
        if not (server := self.backend.server).is_ollama:
            return LoadOptions()
        heeded = options.as_heeded_by(server.version, self.info.engine)
        return heeded.at_most(self.backend.settings.max_context)

    def context_for(self, options: LoadOptions, now: float) -> int | None:
        """None if it is not known."""
        return self.heeds(options).num_ctx or self.context.believed(now)

    def certain_context(self, options: LoadOptions) -> int:
        """Ollama lowers a `num_ctx` to the model's own limit, which is at least its default."""
        least = self.context.default if self.context.is_certain else None
        least = least or SMALLEST_CONTEXT
        return min(self.heeds(options).num_ctx or least, least) - self.context.unforeseen

    def is_loaded_for(self, options: LoadOptions) -> bool:
        return self.backend.memory.holds(self.model, self.heeds(options))

    def is_penalized(self, options: LoadOptions, now: float) -> bool:
        """Whether to use it only when there is no other."""
        return now < self.backend.health.ejected_until or self.penalties.apply_to(options, now)

    def reset(self) -> None:
        self.slots.reset(self.backend.slots)
        self.caches.clear()
        self.context.is_certain = False
        server = self.backend.server
        is_new = bool(server.version) and is_at_least(server.version, 0, 30)
        self.caches.expect_ram_cache(is_new or not server.is_ollama)

    def was_not_listed(self, asked: float) -> None:
        """Models made from the same weights share a process, which is listed under one name."""
        installed, loaded = self.backend.listed, self.backend.loaded.items()
        twins = (
            e for model, e in loaded if model in installed and self.info.is_like(installed[model])
        )
        self.context.guessed(next((each.context_length for each in twins), None), asked)

    def was_listed(self, loaded: ModelInfo, asked: float) -> None:
        if not any(self.heeds(each.demand.constraints.options).num_ctx for each in self.leases):
            self.context.listed(loaded.context_length, asked, not self.backend.server.is_ollama)
        if self.is_on_cpu and loaded.is_on_gpu:
            self.speed = SpeedStats()
        self.is_on_cpu = loaded.is_on_gpu is False
