"""One kind of small stored record, kept in memory too, so that a store that fails stops nothing."""

import asyncio
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from app.storage.state import StateError, StateStore

_FORMAT = 1
"""Also that of a record which names none."""


class Document(msgspec.Struct, frozen=True, kw_only=True):
    format: int = _FORMAT
    """One in another format is left in the store, and not read."""


D = TypeVar("D", bound=msgspec.Struct)


class Documents(Generic[D]):
    """A change holds at once, and is saved by the next `sync` that the store allows."""

    def __init__(self, store: StateStore | None, kind: str, shape: type[D]):
        self._store = store
        self._kind = kind
        self._decode = msgspec.json.Decoder(shape).decode
        self._unsaved: dict[str, D | None] = {}
        self._turn = asyncio.Lock()
        self.by_name: dict[str, D] = {}

    def set(self, name: str, document: D | None) -> None:
        if self.by_name.get(name) != document:
            self.overwrite(name, document)

    def overwrite(self, name: str, document: D | None) -> None:
        """Even if nothing seems to change, since another process may have stored one meanwhile."""
        self._unsaved[name] = document
        self._take(self.by_name)

    async def save(self) -> str:
        """Returns why it could not, if it could not."""
        async with self._turn:
            try:
                for name, document in [*self._unsaved.items()]:
                    await self._write(name, document)
                    if self._unsaved[name] is document:
                        del self._unsaved[name]
            except StateError as error:
                return str(error)
        return ""

    async def sync(self) -> None:
        """Also reads what other processes have stored. Others report a store that fails."""
        await self.save()
        async with self._turn:
            with suppress(StateError):
                if self._store:
                    self._take(self._parsed(await self._store.documents(self._kind)))

    async def _write(self, name: str, document: D | None) -> None:
        if self._store and document:
            await self._store.put(self._kind, name, msgspec.json.encode(document).decode())
        elif self._store:
            await self._store.delete(self._kind, name)

    def _parsed(self, texts: dict[str, str]) -> dict[str, D]:
        documents = {}
        for name, text in texts.items():
            with suppress(ValueError):
                if getattr(document := self._decode(text), "format", _FORMAT) == _FORMAT:
                    documents[name] = document
        return documents

    def _take(self, stored: dict[str, D]) -> None:
        self.by_name = {name: each for name, each in (stored | self._unsaved).items() if each}
