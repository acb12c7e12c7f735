"""Lists, shows and prunes stored conversations."""

import asyncio
import logging
from datetime import UTC, datetime
from typing import Any

from app.features.conversations import history
from app.features.conversations.expiry import Expiry, microseconds
from app.features.conversations.snapshots import Snapshots
from app.features.conversations.store import ConversationKey, Head, Store, StoreError
from app.protocol.codecs.native import NativeCodec
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.errors import ApiError
from app.runtime.services import Service
from app.scheduling.pool import BackendPool
from app.telemetry.logs import log
from app.telemetry.problems import Problems

_PRUNE_AT_LEAST_EVERY = 60.0


class Archive(Service):
    def __init__(self, store: Store, expiry: Expiry, snapshots: Snapshots, pool: BackendPool):
        self.store = store
        self._snapshots = snapshots
        self._pool = pool
        self._expiry = expiry
        self._problems = Problems(logging.ERROR)

    async def page(self, owner: str | None, before: int | None, limit: int) -> dict[str, Any]:
        heads = await self.store.page(owner, before, limit + 1)
        return {
            "conversations": [self._describe(head) for head in heads[:limit]],
            "next": heads[limit - 1].updated if len(heads) > limit else None,
        }

    async def show(self, key: ConversationKey) -> dict[str, Any] | None:
        if (stored := await self.store.load(key)) is None:
            return None
        head, turns = stored
        try:
            messages = history.messages_of(turns, NativeCodec)
        except ApiError:  # only /v1 can hold some things, such as an image's URL
            messages = history.messages_of(turns, OpenAICodec)
        return self._describe(head) | {"options": history.options_of(turns), "messages": messages}

    async def prune(self, owner: str | None, older_than: float) -> int:
        return await self._prune_before(owner, max(microseconds() - int(older_than * 1e6), 0))

    async def delete(self, key: ConversationKey) -> bool:
        if existed := await self.store.delete(key):
            self._snapshots.some_were_deleted()
        return existed

    async def run(self) -> None:
        """Its first round also finds a damaged store before any client does."""
        while True:
            max_age = self._expiry.max_age
            try:
                if count := await self._prune_before(None, await self._expiry.cutoff()):
                    log.info("%d conversations passed max_age and were deleted", count)
                self._problems.ended()
            except StoreError as error:
                self._problems.met(str(error))
            await asyncio.sleep(2 if self._problems else min(max_age / 2, _PRUNE_AT_LEAST_EVERY))

    async def stop(self) -> None:
        await self.store.close()

    def add_to_status(self, status: dict[str, Any]) -> None:
        status["warnings"] += self._problems.values() or filter(None, [self.store.problem])

    async def _prune_before(self, owner: str | None, before: int) -> int:
        if count := await self.store.prune(owner, before):
            self._snapshots.some_were_deleted()
        return count

    def _describe(self, head: Head) -> dict[str, Any]:
        backend = self._pool.backends.get(head.backend)
        runners = backend.runners.values() if backend and backend.health.is_reachable else ()
        if (is_active := self._snapshots.is_in_a_slot(head)) is None:
            is_active = any(runner.caches.holds(head.mark) for runner in runners)
        return {
            "id": head.id,
            "client": head.owner or None,
            "model": head.model,
            "turns": head.turns,
            "size": head.size,
            "created_at": datetime.fromtimestamp(head.created / 1e6, UTC).isoformat(),
            "updated_at": datetime.fromtimestamp(head.updated / 1e6, UTC).isoformat(),
            "state": "active" if is_active else "stored",
            "backend": head.backend if is_active else None,
            "saved_on": self._snapshots.saved_on(head),
        }


async def copy_all(source: Store, target: Store) -> tuple[int, int]:
    """Returns how many were copied, and how many the target already had and kept."""
    copied = kept = 0
    before = None
    while heads := await source.page(None, before, 200):
        for head in heads:
            if stored := await source.load(head.key):
                is_copied = await target.append(*stored)
                copied, kept = copied + is_copied, kept + (not is_copied)
        before = heads[-1].updated
    return copied, kept
