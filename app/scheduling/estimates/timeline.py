"""When a request was sent, got its slot and spoke. Slot counts and speeds are learned from this."""

from dataclasses import dataclass

from app.scheduling.demand import Demand


@dataclass(slots=True, eq=False)
class Timeline:
    demand: Demand
    granted: float
    started: float
    """When it is thought to have got a slot: at the grant, unless it was sent ahead."""
    queued_upstream: bool = False
    """It is beyond the known slots, and may be waiting inside Ollama."""
    probed_slot_count: int = 0
    """If it was sent ahead, the slot count at the time."""
    is_cold: bool = False
    """Its model has to be loaded first."""
    shares_backend: bool = False
    """Another model was busy there, so a load may have had to wait for room."""
    cached_size: int = 0
    ram_needed: int = 0
    """For the runner to have kept that since the last turn."""
    first_byte_at: float = 0
    chunks_received: int = 0
    """Reads that brought a fresh token, rather than a backlog of them."""
