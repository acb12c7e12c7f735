"""State in the cluster's store."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import lru_cache
from secrets import token_hex
from typing import Any

from app.cluster.connection import connect, script, talking_to
from app.storage.state import (
    COUNTS,
    DIMENSIONS,
    FORMAT,
    Counts,
    Group,
    Spender,
    StateError,
    UsageKey,
)

_PREFIX = f"corral:state:{FORMAT}:"
_FIELDS_A_PAGE = 1000
_REPLACE = """
if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
return 1
"""


class ClusterState:
    def __init__(self, url: str):
        self._redis: Any = connect(url)
        self._add_usage = script(self._redis, "usage.lua")
        self._writer = token_hex(6)

    async def documents(self, kind: str) -> dict[str, str]:
        async with self._reporting():
            stored = await self._redis.hgetall(f"{_PREFIX}documents:{kind}")
        return {_text(name): _text(document) for name, document in stored.items()}

    async def put(self, kind: str, name: str, document: str, only_if_new: bool = False) -> bool:
        write = self._redis.hsetnx if only_if_new else self._redis.hset
        async with self._reporting():
            is_new = await write(f"{_PREFIX}documents:{kind}", name, document)
            return bool(is_new) or not only_if_new

    async def replace(self, kind: str, name: str, old: str, new: str) -> bool:
        key = f"{_PREFIX}documents:{kind}"
        async with self._reporting():
            return bool(await self._redis.eval(_REPLACE, 1, key, name, old, new))

    async def delete(self, kind: str, name: str) -> bool:
        async with self._reporting():
            return bool(await self._redis.hdel(f"{_PREFIX}documents:{kind}", name))

    async def flush(self) -> None:
        """The store's own settings decide that."""

    async def add_usage(
        self, batch: str, usage: Mapping[UsageKey, Counts], spent: Mapping[Spender, int]
    ) -> None:
        # Counts go as text, since Lua would write a large number with an exponent.
        rows = [
            {"hour": key.hour, "key": json.dumps(key[1:]), "counts": [*map(str, counts)]}
            for key, counts in usage.items()
        ]
        days = [
            {"day": key.day, "key": json.dumps(key[1:]), "tokens": str(tokens)}
            for key, tokens in spent.items()
        ]
        encoded = json.dumps({"writer": self._writer, "id": batch, "usage": rows, "spent": days})
        async with self._reporting():
            await self._add_usage(args=[_PREFIX, encoded])

    async def usage(
        self, since_hour: int, by: Sequence[str], client: str | None
    ) -> AsyncIterator[Sequence[tuple[Group, Counts]]]:
        places = [*map(DIMENSIONS.index, by)]
        for hour in await self._hours(since_hour, "+inf"):
            async for fields in self._pages(f"{_PREFIX}usage:{hour}"):
                page = []
                for field, count in fields:
                    values: Group = (*_names(field[1:]), hour // 24, hour)
                    if client in (None, values[0]):
                        counts = [0] * len(COUNTS)
                        counts[int(field[:1]) - 1] = int(count)
                        page.append((tuple([values[place] for place in places]), counts))
                yield page

    async def last_hour_used(self, before_hour: int) -> int | None:
        return max(await self._hours(0, before_hour - 1), default=None)

    async def spent(self, day: int) -> Counter[Spender]:
        spent = Counter[Spender]()
        async for fields in self._pages(f"{_PREFIX}spent:{day}"):
            spent.update({Spender(day, *_names(key)): int(tokens) for key, tokens in fields})
        return spent

    async def prune_usage(self, before_hour: int, today: int) -> None:
        for hour in await self._hours(0, before_hour - 1):
            async with self._reporting():
                await self._redis.unlink(f"{_PREFIX}usage:{hour}")
                await self._redis.zrem(f"{_PREFIX}hours", hour)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _hours(self, first: int, last: int | str) -> list[int]:
        async with self._reporting():
            return [*map(int, await self._redis.zrangebyscore(f"{_PREFIX}hours", first, last))]

    async def _pages(self, key: str) -> AsyncIterator[list[tuple[bytes, bytes]]]:
        """A hash's fields, each once, although a scan may repeat some."""
        seen: set[bytes] = set()
        cursor = None
        while cursor != 0:
            async with self._reporting():
                cursor, fields = await self._redis.hscan(key, cursor or 0, count=_FIELDS_A_PAGE)
            yield [pair for pair in fields.items() if pair[0] not in seen]
            seen.update(fields)

    def _reporting(self) -> AbstractAsyncContextManager[None]:
        return talking_to(self._redis, StateError)


def _text(stored: bytes) -> str:
    return stored.decode(errors="replace")


@lru_cache(maxsize=16384)
def _names(encoded: bytes) -> list[str]:
    return list(json.loads(encoded))
