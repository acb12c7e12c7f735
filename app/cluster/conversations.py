"""Conversations in the cluster's store."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from msgspec.structs import replace

from app.cluster.connection import FORMAT, STORED_DATA_TIMEOUT, connect, script, talking_to
from app.features.conversations.store import ConversationKey, Head, StoreError, Turn, decode, encode

_PRUNED_AT_ONCE = 200

Hold = Callable[[ConversationKey], AbstractAsyncContextManager[Any]]


class ClusterStore:
    problem = ""  # status already says when the cluster's store is down

    def __init__(self, url: str, hold: Hold = nullcontext):
        self._redis = connect(url)
        self._script = script(self._redis, "conversations.lua")
        self._hold = hold

    async def load(self, key: ConversationKey) -> tuple[Head, list[Turn]] | None:
        head, turns = await self._run("load", json.dumps(key))
        return (_head(*head), [decode(turn, Turn) for turn in turns]) if head[0] else None

    async def append(self, head: Head, turns: Sequence[Turn]) -> bool:
        deadline = int(await self._run("time")) + int(STORED_DATA_TIMEOUT) - 2
        facts = (deadline, json.dumps(head.key), *head.key, head.updated, head.turns, encode(head))
        return bool(await self._run("append", *facts, *map(encode, turns)))

    async def delete(self, key: ConversationKey) -> bool:
        return bool(await self._run("delete", json.dumps(key)))

    async def page(self, owner: str | None, before: int | None, limit: int) -> list[Head]:
        found = await self._run("page", _index(owner), before or 2**62, limit)
        return [_head(*head) for head in found if head[0]]

    async def owners(self, conversation_id: str) -> list[str]:
        return sorted(owner.decode() for owner in await self._run("owners", conversation_id))

    async def prune(self, owner: str | None, before: int) -> int:
        total = 0
        while deleted := sum(await self._run("prune", _index(owner), before, _PRUNED_AT_ONCE)):
            total += deleted
        return total

    def hold(self, key: ConversationKey) -> AbstractAsyncContextManager[None]:
        return self._hold(key)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, action: str, *arguments: str | int) -> Any:
        async with talking_to(self._redis, StoreError):
            return await self._script(args=[action, FORMAT, *arguments])


def _index(owner: str | None) -> str:
    return "corral:updated" if owner is None else f"corral:updated:{owner}"


def _head(encoded: bytes, updated: bytes) -> Head:
    return replace(decode(encoded, Head), updated=int(updated))
