"""What replicas tell each other. Times are on the store's clock."""

from msgspec import Struct, field


class ReplicaState(Struct):
    """All that one replica holds and waits for. Each one replaces the last."""

    replica: str
    held: dict[str, int] = {}
    """By the key of a runner, a backend, a client or a conversation."""
    waiting: dict[str, float] = {}
    """Since when it has waited for each conversation."""
    wants: dict[str, tuple[float, float]] = {}
    """Its rank for each full runner that it has a call for: urgency, then its last turn."""
    slots: dict[str, tuple[int, float]] = {}
    """Slot counts above one, and when they were found."""
    probing: dict[str, bool] = field(default_factory=dict, name="surveying")
    at: float = 0
    has_changed_drains: bool = False


class Claim(Struct, omit_defaults=True):
    key: str
    limit: int | None = None
    since: float | None = None
    """If given, it does not overtake a replica that has waited longer."""
    per_minute: int | None = None
    backend: str | None = None
    load_seen: int | None = None


class Finished(Struct):
    """A request that ended well, and what it left behind on its runner."""

    runner: str
    num_ctx: int | None
    other_options: list[tuple[str, bool | float]]
    size: int
    prefixes: list[tuple[int, int]]
    is_dialogue: bool
    span: tuple[float, float] | None
    prefix_hashes: list[int] = field(name="marks")
