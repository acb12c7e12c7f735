"""When a conversation has passed `conversations.max_age`."""

import time

from app.features.conversations.store import Head, Store
from app.settings import SettingsRef
from app.storage.retention import RetentionClock


def microseconds() -> int:
    return time.time_ns() // 1000


class Expiry:
    def __init__(self, store: Store, settings: SettingsRef):
        self._store = store
        self._settings = settings
        self._clock = RetentionClock(self._newest_before)

    @property
    def max_age(self) -> float:
        return self._settings.current.conversations.max_age

    async def cutoff(self) -> int:
        """In microseconds. Those that were last used before it have expired."""
        return max(int((await self._clock.now(self.max_age) - self.max_age) * 1e6), 0)

    async def has_expired(self, head: Head) -> bool:
        looks_old = microseconds() - head.updated > self.max_age * 1e6
        return looks_old and head.updated < await self.cutoff()

    async def _newest_before(self, seconds: float) -> float | None:
        heads = await self._store.page(None, int(seconds * 1e6), 1)
        return heads[0].updated / 1e6 if heads else None
