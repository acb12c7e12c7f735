"""What kind of machine to simulate."""

from dataclasses import dataclass, field


@dataclass
class Spec:
    models: list[str] = field(default_factory=lambda: ["m:latest"])
    """A name that contains `embed` is an embedding model."""
    slots: int = 1
    tokens_per_second: float = 0
    """Of each slot. Zero is instant, here and below."""
    prompt_tokens_per_second: float = 0
    load_seconds: float = 0
    seconds_before_slot: float = 0
    """Work that overlaps with other requests' generation."""
    max_loaded: int = 3
    answer_tokens: int = 12
    """Where an answer ends by itself."""
    version: str = "0.24.0"
    weights: str = ""
    """Machines that differ in this have different digests for the same name."""
    port: int = 0
