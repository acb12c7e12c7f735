"""Which conversation is in which of a llama.cpp server's files. No route lists them."""

import json
from contextlib import suppress
from hashlib import sha256
from itertools import count
from typing import NamedTuple, Self

import msgspec

from app.features.conversations.store import ConversationKey, Head
from app.storage.state import StateStore

_KIND = "snapshots"


class Identity(NamedTuple):
    """An ID that is deleted and used again is another conversation."""

    owner: str
    id: str
    created: int

    @classmethod
    def of(cls, head: Head) -> Self:
        return cls(head.owner, head.id, head.created)

    @property
    def key(self) -> ConversationKey:
        return ConversationKey(self.owner, self.id)


class Snapshot(msgspec.Struct, frozen=True):
    """Its fields are part of the stored format."""

    conversation: Identity
    used: float
    """When its last turn ended, in seconds since 1970."""
    mark: int = 0
    """The fingerprint by which its next turn is recognised."""
    weights: str = ""
    """The model's digest. Empty while the file must not be restored."""


class SnapshotFiles:
    """One backend's. Changing them may raise StateError."""

    def __init__(self, backend: str, store: StateStore):
        self._backend = backend
        self._store = store
        self.by_number: dict[int, Snapshot] = {}

    def name(self, number: int) -> str:
        """Several servers may share a folder."""
        return f"corral-{sha256(self._backend.encode()).hexdigest()[:8]}-{number}.bin"

    def number_of(self, conversation: Identity) -> int | None:
        found = (n for n, each in self.by_number.items() if each.conversation == conversation)
        return next(found, None)

    def number_for(self, conversation: Identity, most: int) -> int:
        """Its own, or an unused one, or else that of the least recently used."""
        if (own := self.number_of(conversation)) is not None:
            return own
        if (unused := next(n for n in count() if n not in self.by_number)) < most:
            return unused
        return min(range(most), key=lambda n: self.by_number[n].used)

    async def put(self, number: int, snapshot: Snapshot) -> None:
        document = msgspec.json.encode(snapshot).decode()
        await self._store.put(_KIND, json.dumps([self._backend, number]), document)
        self.by_number[number] = snapshot

    async def remove(self, number: int) -> None:
        await self._store.delete(_KIND, json.dumps([self._backend, number]))
        del self.by_number[number]


async def load_files(store: StateStore) -> dict[str, SnapshotFiles]:
    """By backend."""
    files: dict[str, SnapshotFiles] = {}
    for name, document in (await store.documents(_KIND)).items():
        with suppress(ValueError):
            backend, number = msgspec.json.decode(name, type=tuple[str, int])
            snapshot = msgspec.json.decode(document, type=Snapshot)
            files.setdefault(backend, SnapshotFiles(backend, store)).by_number[number] = snapshot
    return files
