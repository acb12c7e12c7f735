"""What a store of conversations holds, and must be able to do."""

import json
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from app.protocol.errors import ApiError


class ConversationKey(NamedTuple):
    owner: str
    """The client's name, or empty if there are no clients."""
    id: str


class Head(msgspec.Struct):
    """All of a conversation but its messages. Its fields are part of the stored format."""

    owner: str
    id: str
    created: int
    updated: int
    """In microseconds since 1970. No two conversations share one, so it serves for paging."""
    model: str = ""
    turns: int = 0
    size: int = 0
    backend: str = ""
    mark: int = 0
    """The fingerprint by which a backend's prompt cache is known to hold it."""

    @property
    def key(self) -> ConversationKey:
        return ConversationKey(self.owner, self.id)


class Turn(msgspec.Struct):
    """Its fields are part of the stored format."""

    dialect: str
    messages: list[dict[str, Any]]
    """Those that the client added, and then the answer, as they were in that dialect."""
    options: dict[str, Any] = {}
    """Those that it set."""
    system: list[dict[str, Any]] | None = None
    """Set if it replaced the system prompt."""


Stored = TypeVar("Stored", Head, Turn)


class Store(Protocol):
    """Any method may raise StoreError."""

    problem: str
    """Why the last turn could not be stored, if nothing else would show that."""

    async def load(self, key: ConversationKey) -> tuple[Head, list[Turn]] | None: ...

    async def append(self, head: Head, turns: Sequence[Turn]) -> bool:
        """All or nothing, and durably. False unless they follow on exactly from the stored ones."""

    async def delete(self, key: ConversationKey) -> bool: ...

    async def page(self, owner: str | None, before: int | None, limit: int) -> list[Head]:
        """Latest first. No owner means everyone's."""

    async def owners(self, conversation_id: str) -> list[str]: ...

    async def prune(self, owner: str | None, before: int) -> int: ...

    def hold(self, key: ConversationKey) -> AbstractAsyncContextManager[None]:
        """Keeps other processes from running a turn of this conversation."""

    async def close(self) -> None: ...


class StoreError(ApiError):
    def __init__(self, problem: str):
        super().__init__(503, f"conversations are unavailable: {problem}")


def encode(value: Head | Turn) -> str:
    """As ASCII, which can hold even a lone surrogate from a client."""
    return json.dumps(msgspec.structs.asdict(value), separators=(",", ":"))


def decode(text: str | bytes, kind: type[Stored]) -> Stored:
    try:
        return msgspec.convert(json.loads(text), kind)
    except ValueError:
        raise StoreError("this conversation is damaged in the store") from None
