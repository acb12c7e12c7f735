"""What the scheduler knows about one Ollama server."""

from collections import Counter

from app.ollama.inventory import ModelInfo
from app.ollama.names import matches
from app.scheduling.health import Health
from app.scheduling.memory import LoadedModels
from app.scheduling.runner import Lease, Runner
from app.settings import BackendSettings

FROZEN_AFTER = 10.0


class Backend:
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
        self.answer_tokens = 0

    @property
    def in_flight(self) -> int:
        """Other replicas' requests included."""
        return len(self.leases) + self.load_elsewhere

    def may_serve(self, model: str) -> bool:
        return matches(model, self.settings.models)

    def is_frozen(self, now: float) -> bool:
        """Failing probes is not enough: an overloaded machine does that, and still answers."""
        return not self.health.is_reachable and now - self.last_response_at > FROZEN_AFTER

    def take_loaded(self, listing: dict[str, ModelInfo], asked: float) -> None:
        # A restart between two probes shows only as models that are no longer loaded.
        for model in self.loaded.keys() - listing.keys():
            if runner := self.runners.get(model):
                runner.forget()
        self.loaded = listing
        busy = {lease.demand.constraints.model or "" for lease in self.leases}
        is_loading = any(lease.is_cold and not lease.first_byte_at for lease in self.leases)
        self.memory.correct(listing, self.installed or {}, busy, is_loading, asked)

    def forget(self) -> None:
        """It may have restarted, with other settings and nothing loaded."""
        self.loaded = {}
        self.memory.clear()
        for runner in self.runners.values():
            runner.forget()
