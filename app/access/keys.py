"""Keys that are added and revoked while Corral runs. Only their hashes are stored."""

import asyncio
import json
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import ApiError
from app.settings.fields import hash_key
from app.settings.schema import ClientSettings
from app.state.store import StateError, StateStore
from app.telemetry.logs import log

PREFIX = "corral-"
"""A key that begins so is a real one, and not the dummy that some clients must send."""

_KEYS, _LAST_USES, _FLAGS = "keys", "last-uses", "flags"
_TRUSTED_FOR = 30.0
"""While the store cannot be read. After that a key may have been revoked unseen."""
_SAVE_USES_EVERY = 30.0
_POLL_SHARED, _POLL_OWN = 0.25, 2.0


class StoredKey(NamedTuple):
    client: ClientSettings
    created: float
    expires: float | None


def new_key() -> str:
    return PREFIX + secrets.token_urlsafe(32)


class Keyring:
    def __init__(self, store: StateStore, marker: Path, is_shared: bool):
        """`marker` is a file that says that there have been keys, even if the store is lost."""
        self._store = store
        self._marker = marker
        self._is_shared = is_shared
        self._documents: dict[str, str] = {}
        self._keys: dict[str, StoredKey] = {}
        """By hash."""
        self._uses: dict[str, float] = {}
        self._read_at = self._uses_saved_at = time.monotonic()
        self._reading = asyncio.Lock()
        self.is_in_use = False
        """Then every caller needs a key, also once the last has been revoked."""
        self.problem = ""

    @property
    def clients(self) -> list[ClientSettings]:
        return [key.client for key in self._keys.values()]

    def find(self, key_hash: str) -> ClientSettings | None:
        key, now = self._keys.get(key_hash), time.time()
        if key is None or (key.expires and key.expires <= now):
            return None
        self._uses[key.client.name] = now
        return key.client

    async def add(self, secret: str, client: ClientSettings, lifetime: float | None) -> None:
        now = time.time()
        settings = client.model_dump(mode="json", exclude_defaults=True, exclude={"key"})
        document = {
            "client": settings | {"key_sha256": hash_key(secret)},
            "created": now,
            "expires": lifetime and now + lifetime,
        }
        await self._store.put(_FLAGS, "keys", "true")
        if not await self._store.put(_KEYS, client.name, json.dumps(document), only_if_new=True):
            raise ApiError(409, f"there is a key named {client.name!r} already; revoke it first")
        await self._take_effect()

    async def revoke(self, name: str) -> None:
        if not await self._store.delete(_KEYS, name):
            raise ApiError(404, f"no stored key is named {name!r}")
        await self._take_effect()
        self._uses.pop(name, None)
        await self._store.delete(_LAST_USES, name)

    async def describe(self) -> list[dict[str, Any]]:
        stored = await self._store.documents(_LAST_USES)
        uses = {name: float(text) for name, text in stored.items()} | self._uses
        keys = sorted(self._keys.values(), key=lambda key: key.client.name)
        return [
            client.model_dump(mode="json", exclude={"key", "key_sha256", "networks"})
            | {
                "created": _date(created),
                "expires": _date(expires),
                "last_used": _date(uses.get(client.name)),
            }
            for client, created, expires in keys
        ]

    async def keep_reading(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SHARED if self._is_shared else _POLL_OWN)
            await self.read()
            if time.monotonic() - self._uses_saved_at > _SAVE_USES_EVERY:
                await self.save_uses()

    async def read(self) -> None:
        async with self._reading:
            try:
                documents = await self._store.documents(_KEYS)
                if documents != self._documents:
                    keys = map(_parse, documents.values())
                    self._keys = {key.client.key_sha256 or "": key for key in keys if key}
                if not self.is_in_use and (documents or await self._store.documents(_FLAGS)):
                    self._mark()
                self._documents, self._read_at, self.problem = documents, time.monotonic(), ""
            except StateError as error:
                if str(error) != self.problem:
                    log.error("%s", error)
                self.problem = str(error)
                if time.monotonic() - self._read_at > _TRUSTED_FOR:
                    self._documents, self._keys = {}, {}
            with suppress(OSError):
                self.is_in_use = self.is_in_use or self._marker.exists()

    async def save_uses(self) -> None:
        self._uses_saved_at = time.monotonic()
        with suppress(StateError):
            for name, used in [*self._uses.items()]:
                await self._store.put(_LAST_USES, name, str(used))
                if self._uses.get(name) == used:
                    del self._uses[name]

    async def _take_effect(self) -> None:
        await self.read()
        if self._is_shared:  # other replicas have read it by the time that this returns
            await asyncio.sleep(2 * _POLL_SHARED)

    def _mark(self) -> None:
        self.is_in_use = True
        with suppress(OSError):
            self._marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._marker.touch(mode=0o600)


def _parse(text: str) -> StoredKey | None:
    """One that cannot be read opens nothing."""
    try:
        document = json.loads(text)
        client = ClientSettings.model_validate(document["client"])
        return StoredKey(client, document["created"], document["expires"])
    except (ValueError, LookupError, TypeError):
        return None


def _date(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None
