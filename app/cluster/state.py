"""State in the cluster's store."""

import json
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from secrets import token_hex
from typing import Any

from app.cluster.connection import FAILURES, connect, describe, script
from app.state.store import COUNTS, DIMENSIONS, FORMAT, Counts, Group, Spender, StateError, UsageKey

_PREFIX = f"corral:state:{FORMAT}:"
_TIMEOUT = 5.0


class ClusterState:
    def __init__(self, url: str):
        self._redis: Any = connect(url, _TIMEOUT)
        self._add_usage = script(self._redis, "usage.lua")
        self._writer = token_hex(6)

    async def documents(self, kind: str) -> dict[str, str]:
        async with self._reporting():
            stored = await self._redis.hgetall(f"{_PREFIX}documents:{kind}")
        return {name.decode(): document.decode() for name, document in stored.items()}

    async def put(self, kind: str, name: str, document: str, only_if_new: bool = False) -> bool:
        write = self._redis.hsetnx if only_if_new else self._redis.hset
        async with self._reporting():
            is_new = await write(f"{_PREFIX}documents:{kind}", name, document)
            return bool(is_new) or not only_if_new

    async def delete(self, kind: str, name: str) -> bool:
        async with self._reporting():
            return bool(await self._redis.hdel(f"{_PREFIX}documents:{kind}", name))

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
    ) -> Mapping[Group, Counts]:
        totals: defaultdict[Group, list[int]] = defaultdict(lambda: [0] * len(COUNTS))
        places = [*map(DIMENSIONS.index, by)]
        async with self._reporting():
            for hour in await self._hours(since_hour, "+inf"):
                # An hour at a time, so that memory is flat and streams get their turns.
                for field, count in (await self._redis.hgetall(f"{_PREFIX}usage:{hour}")).items():
                    values: Group = (*_names(field[1:]), hour // 24)
                    if client in (None, values[0]):
                        group = tuple([values[place] for place in places])
                        totals[group][int(field[:1]) - 1] += int(count)
        return totals

    async def spent(self, day: int) -> Counter[Spender]:
        async with self._reporting():
            stored = await self._redis.hgetall(f"{_PREFIX}spent:{day}")
        return Counter({Spender(day, *_names(key)): int(tokens) for key, tokens in stored.items()})

    async def prune_usage(self, before_hour: int, today: int) -> None:
        async with self._reporting():
            for hour in await self._hours(0, before_hour - 1):
                await self._redis.unlink(f"{_PREFIX}usage:{hour}")
                await self._redis.zrem(f"{_PREFIX}hours", hour)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _hours(self, first: int, last: int | str) -> list[int]:
        return [*map(int, await self._redis.zrangebyscore(f"{_PREFIX}hours", first, last))]

    @asynccontextmanager
    async def _reporting(self) -> AsyncIterator[None]:
        try:
            yield
        except FAILURES as error:
            await self._redis.connection_pool.disconnect(inuse_connections=False)  # all are dead
            raise StateError(f"the cluster's store failed ({describe(error)})") from None


@lru_cache(maxsize=16384)
def _names(encoded: bytes) -> list[str]:
    return list(json.loads(encoded))
