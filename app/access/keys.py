"""Keys that are added and revoked while Corral runs. Only their hashes are stored.

A store that is full, read-only or damaged elsewhere still gives its keys. One that has never been
read, or is lost after it had keys, admits only the clients in the settings.
"""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Self

from app.protocol.errors import ApiError
from app.runtime.services import Service
from app.settings import Settings
from app.settings.guard import keys_marker
from app.settings.schema import ClientSettings
from app.storage.state import StateError, StateStore
from app.telemetry.problems import Problems

PREFIX = "corral-"
"""A key that begins so is a real one, and not the dummy that some clients must send."""

_KEYS, _LAST_USES, _FLAGS = "keys", "last-uses", "flags"
_TRUSTED_FOR = 30.0
"""While a shared store cannot be read. After that another replica may have revoked a key unseen."""
_SAVE_USES_EVERY = 30.0
_POLL_SHARED, _POLL_OWN = 0.25, 2.0
_NOT_LISTED = {"key", "key_sha256", "networks", "user_jwt_secret"}


class Admittance(Enum):
    """Who may use this Corral."""

    ANYONE = auto()
    CLIENTS = auto()
    UNKNOWN = auto()
    """The store has never been read, and may have keys. Nobody is let in on that doubt."""


class StoredKey(NamedTuple):
    client: ClientSettings
    created: float
    expires: float | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """One that cannot be read opens nothing."""
        try:
            document = json.loads(text)
            client, expires = ClientSettings.model_validate(document["client"]), document["expires"]
            return cls(client, float(document["created"]), expires and float(expires))
        except (ValueError, LookupError, TypeError):
            return None

    def document(self) -> str:
        client = self.client.model_dump(mode="json", exclude_defaults=True)
        return json.dumps({"client": client, "created": self.created, "expires": self.expires})


def new_key() -> str:
    return PREFIX + secrets.token_urlsafe(32)


def marker_beside(state_file: Path) -> Path:
    """An empty file that says that there have been keys, even if the store is lost."""
    return state_file.with_name(f"{state_file.name}-has-keys")


class Keyring(Service):
    def __init__(self, store: StateStore, settings: Settings):
        self._store = store
        self._markers = [marker_beside(settings.state.file)]
        if settings.state.path:  # its disk may not be mounted next time
            self._markers.append(keys_marker(str(settings.state.path.absolute())))
        self._is_shared = settings.cluster.url is not None
        self._documents: dict[str, str] = {}
        self._by_name: dict[str, StoredKey] = {}
        self._by_hash: dict[str | None, StoredKey] = {}
        self._revoking: dict[str, str] = {}
        """Documents whose keys are refused already, though the store has yet to delete them."""
        self._uses: dict[str, float] = {}
        self._read_at: float | None = None
        self._uses_saved_at = time.monotonic()
        self._reading = asyncio.Lock()
        self._has_had_keys = False
        self.on_change: Callable[[], None] = lambda: None
        self.on_new_limits: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        self.problems = Problems(logging.ERROR)

    @property
    def clients(self) -> list[ClientSettings]:
        return [key.client for key in self._by_name.values()]

    def admittance(self, settings: Settings) -> Admittance:
        """Once there has been a stored key, callers need one even after the last is revoked."""
        if settings.clients or self._has_had_keys:
            return Admittance.CLIENTS
        return Admittance.UNKNOWN if self._read_at is None else Admittance.ANYONE

    def find(self, key_hash: str) -> ClientSettings | None:
        key, now = self._by_hash.get(key_hash), time.time()
        if key is None or (key.expires and key.expires <= now):
            return None
        self._uses[key.client.name] = now
        return key.client

    async def add(self, client: ClientSettings, expires: float | None) -> None:
        document = StoredKey(client, time.time(), expires).document()
        await self._store.put(_FLAGS, "keys", "true")
        if not await self._store.put(_KEYS, client.name, document, only_if_new=True):
            advice = "change it with `corral keys set`, or revoke it first"
            raise ApiError(409, f"there is a key named {client.name!r} already; {advice}")
        try:
            await self._take_effect()
        except StateError:  # nobody has been shown it, so its name must not stay taken
            self._revoking[client.name] = document
            raise
        await self.on_new_limits()

    async def change(self, name: str, edit: Callable[[StoredKey], StoredKey]) -> None:
        old = (await self._store.documents(_KEYS)).get(name, "")
        if name in self._revoking or (key := StoredKey.parse(old)) is None:
            raise _no_such_key(name)
        if not await self._store.replace(_KEYS, name, old, edit(key).document()):
            raise ApiError(409, f"the key {name!r} was changed or revoked just now; look again")
        await self._take_effect()
        await self.on_new_limits()

    async def revoke(self, name: str) -> None:
        """It stops working here at once, even if the store refuses the change."""
        was_known = name in self._documents
        if was_known:
            self._revoking[name] = self._documents[name]
            self._take(self._documents)
        try:
            if not await self._store.delete(_KEYS, name) and not was_known:
                raise _no_such_key(name)
            await self._take_effect()
        except StateError as error:
            if not was_known:
                raise
            if name not in self._revoking:
                uncopied = "the key is revoked, but a plain copy of the file would still have it"
                raise ApiError(503, f"{uncopied}. {error}") from None
            unsaved = "but that is not stored yet, and a restart would undo it"
            raise ApiError(
                503, f"the key is refused here from now on, {unsaved}. {error}"
            ) from None
        self._uses.pop(name, None)
        await self._store.delete(_LAST_USES, name)

    async def describe(self, name: str | None = None) -> Iterator[dict[str, Any]]:
        """The rows are made as they are read, which may be in a thread."""
        stored = await self._store.documents(_LAST_USES)
        uses = {each: float(text) for each, text in stored.items()} | self._uses
        keys = [key for each, key in sorted(self._by_name.items()) if name in (None, each)]
        return (
            client.model_dump(mode="json", exclude=_NOT_LISTED)
            | {
                "created": _date(created),
                "expires": _date(expires),
                "last_used": _date(uses.get(client.name)),
            }
            for client, created, expires in keys
        )

    async def start(self) -> None:
        await self.read()

    async def stop(self) -> None:
        await self.save_uses()

    def add_to_status(self, status: dict[str, Any]) -> None:
        status["warnings"] += self.problems.values()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SHARED if self._is_shared else _POLL_OWN)
            await self.read()
            with suppress(StateError):
                await self._save_revocations()
            if time.monotonic() - self._uses_saved_at > _SAVE_USES_EVERY:
                await self.save_uses()

    async def read(self) -> None:
        async with self._reading:
            with suppress(OSError):
                self._has_had_keys |= any(each.exists() for each in self._markers)
            try:
                await self._read()
                self._read_at = time.monotonic()
                self.problems.ended()
            except StateError as error:
                self.problems.met(str(error))
                if self._is_shared and time.monotonic() - (self._read_at or 0) > _TRUSTED_FOR:
                    self._take({})

    async def save_uses(self) -> None:
        self._uses_saved_at = time.monotonic()
        with suppress(StateError):
            for name, used in [*self._uses.items()]:
                await self._store.put(_LAST_USES, name, str(used))
                if self._uses.get(name) == used:
                    del self._uses[name]

    async def _read(self) -> None:
        documents = await self._store.documents(_KEYS)
        self._revoking = {n: each for n, each in self._revoking.items() if documents.get(n) == each}
        if documents != self._documents:
            self._take(documents)
        if documents or await self._store.documents(_FLAGS):
            self._mark()
        elif self._has_had_keys and self._is_shared:
            # The store has lost its data, and a replica on a new disk could not know.
            await self._store.put(_FLAGS, "keys", "true")
        elif self._has_had_keys:
            markers = " and ".join(map(str, self._markers))
            advice = f"restore it, add a key, or to let anyone in, stop and delete {markers}"
            raise StateError(f"the file that had the keys is missing or empty; {advice}")

    def _take(self, documents: dict[str, str]) -> None:
        known, self._by_name = self._by_name, {}
        for name, text in documents.items():
            key = known.get(name) if self._documents.get(name) == text else StoredKey.parse(text)
            if key and name not in self._revoking:
                self._by_name[name] = key
        self._by_hash = {key.client.key_sha256: key for key in self._by_name.values()}
        self._documents = documents
        if self._by_name != known:
            self.on_change()

    async def _save_revocations(self) -> None:
        for name in [*self._revoking]:
            await self._store.delete(_KEYS, name)
            await self._store.flush()

    async def _take_effect(self) -> None:
        await self.read()
        await self._store.flush()
        if self._is_shared:  # other replicas have read it by the time that this returns
            await asyncio.sleep(2 * _POLL_SHARED)

    def _mark(self) -> None:
        self._has_had_keys = True
        for marker in self._markers:
            with suppress(OSError):
                if not marker.exists():
                    marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    marker.touch(mode=0o600)


def _no_such_key(name: str) -> ApiError:
    return ApiError(404, f"no stored key is named {name!r}")


def _date(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None
