"""What a store of state holds, and must be able to do."""

from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from app.protocol.errors import ApiError

FORMAT = 1
DIMENSIONS = ("client", "user", "model", "backend", "day", "hour")
COUNTS = ("requests", "prompt_tokens", "completion_tokens", "estimated_tokens")
"""The last is the part of the two before it that no server reported."""


class UsageKey(NamedTuple):
    hour: int
    """Since 1970, in UTC, as days are."""
    client: str
    user: str
    model: str
    backend: str


class Spender(NamedTuple):
    day: int
    client: str
    user: str
    """Empty for the client's total."""


Counts = Sequence[int]
"""In the order of `COUNTS`."""
Group = tuple[str | int, ...]
"""A value for each dimension that was asked for."""


class StateStore(Protocol):
    """Any method may raise StateError."""

    async def documents(self, kind: str) -> dict[str, str]:
        """JSON texts, by name."""

    async def put(self, kind: str, name: str, document: str, only_if_new: bool = False) -> bool: ...

    async def replace(self, kind: str, name: str, old: str, new: str) -> bool:
        """Only if it is still `old`."""

    async def delete(self, kind: str, name: str) -> bool: ...

    async def flush(self) -> None:
        """Afterwards, a plain copy of the store has every change."""

    async def add_usage(
        self, batch: str, usage: Mapping[UsageKey, Counts], spent: Mapping[Spender, int]
    ) -> None:
        """All or nothing. `batch` names it, so that trying again after a failure adds it once."""

    def usage(
        self, since_hour: int, by: Sequence[str], client: str | None
    ) -> AsyncIterator[Sequence[tuple[Group, Counts]]]:
        """In pages, so that other work gets its turns. A group's counts may be spread over many."""

    async def last_hour_used(self, before_hour: int) -> int | None: ...

    async def spent(self, day: int) -> Counter[Spender]: ...

    async def prune_usage(self, before_hour: int, today: int) -> None: ...

    async def close(self) -> None: ...


class StateError(ApiError):
    def __init__(self, problem: str):
        super().__init__(503, f"Corral's stored state is unavailable: {problem}")
