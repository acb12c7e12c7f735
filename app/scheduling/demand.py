"""What a call asks of the scheduler."""

from collections.abc import Container
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from app.protocol.prompts import Prompt
from app.protocol.requests import LoadOptions


class Priority(IntEnum):
    HIGH = 0
    NORMAL = 1
    LOW = 2


class Constraints(NamedTuple):
    """Which backends may take a call. Calls that differ only in `options` share a lane."""

    model: str | None
    """None for a call that any backend can take."""
    labels: frozenset[str] = frozenset()
    backend: str | None = None
    build: str | None = None
    """Set for the rest of an answer, a hedge, or a piece of a call."""
    pin: Container[str] | None = None
    """For vectors: the builds that may give them."""
    tried: frozenset[str] = frozenset()
    """Used only if there is no other."""
    barred: frozenset[str] = frozenset()
    only: frozenset[str] | None = None
    """The backends that are left for a prompt that was too long for another."""
    options: LoadOptions = LoadOptions()
    takes_slot: bool = True
    route: str = ""
    """Set only if some backend has lacked it."""
    min_context: int = 0
    preempted_on: str | None = None
    """It was running there when Corral stopped it, so a drain or a pause does not bar it."""
    moving_to: str | None = None


@dataclass(slots=True, eq=False)
class Demand:
    constraints: Constraints
    client: str = ""
    priority: Priority = Priority.NORMAL
    prompt: Prompt = field(default_factory=Prompt)
    max_tokens: int | None = None
    generates: bool = True
    """False for an embedding or an image."""
    first_queued_at: float | None = None
    """When its work began, if that has had its turn already. It does not go to the back again."""
    user: str = ""
    """The person behind it, where one client speaks for many."""
    streams: bool = False
    may_be_preempted: bool = True
    unloads: bool = False
    """Its `keep_alive` is so short that the model's going will be no sign of an eviction."""
    is_partial: bool = False
    """The server will read more or less than its prompt: it is being continued, or cut."""
    needs_whole_context: bool = False
    waits_until: float = 0
    """Until then it stays queued even while no backend can take it."""

    def keep_place(self, since: float) -> None:
        self.first_queued_at = self.first_queued_at or since
