"""The rows of the reports on usage and quotas. They are made lazily, off the event loop."""

import asyncio
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from operator import add
from sys import intern
from typing import Any

from app.features.usage.ledger import today
from app.protocol.errors import ApiError
from app.settings.schema import ClientSettings
from app.storage.state import COUNTS, Counts, Group, Spender, StateStore, UsageKey

MOST_ROWS = 250_000

Row = dict[str, Any]


async def usage_rows(
    store: StateStore,
    unsaved: Iterable[tuple[UsageKey, Counts]],
    since_hour: int,
    by: Sequence[str],
    client: str | None,
) -> Iterator[Row]:
    totals: dict[Group, Counts] = {}
    runs: list[list[Group]] = []  # sorted apart, since one long sort would hold the interpreter

    def add_page(page: Iterable[tuple[Group, Counts]]) -> None:
        new = []
        for group, counts in page:
            if known := totals.get(group):
                totals[group] = tuple(map(add, known, counts))
            else:
                new.append(tuple([intern(v) if isinstance(v, str) else v for v in group]))
                totals[new[-1]] = counts
        runs.append(sorted(new))

    own = (
        (
            tuple([key.hour // 24 if name == "day" else getattr(key, name) for name in by]),
            (*counts,),
        )
        for key, counts in unsaved
        if key.hour >= since_hour and client in (None, key.client)
    )
    await asyncio.to_thread(add_page, own)
    async for page in store.usage(since_hour, by, client):
        await asyncio.to_thread(add_page, page)
        if len(totals) > MOST_ROWS:
            advice = "shorten `since`, or name less in `by`"
            raise ApiError(400, f"this report would have over {MOST_ROWS:,} rows; {advice}")
    return (_usage_row(by, each, totals[each]) for each in heapq.merge(*runs) if any(totals[each]))


def quota_rows(
    clients: Sequence[ClientSettings], spent: Sequence[Mapping[Spender, int]]
) -> Iterator[Row]:
    by_client: defaultdict[str, Counter[str]] = defaultdict(Counter)
    day = today()
    for part in spent:
        for spender, tokens in part.items():
            if spender.day == day:
                by_client[spender.client][spender.user] += tokens
    for client in clients:
        by_user = by_client[client.name]
        for user in sorted({"", *by_user}):
            if quota := (client.per_user if user else client).tokens_per_day:
                row = {"client": client.name, "user": user or None, "tokens": by_user[user]}
                yield row | {"tokens_per_day": quota}


def _usage_row(dimensions: Sequence[str], group: Group, counts: Counts) -> Row:
    row: Row = dict(zip((*dimensions, *COUNTS), (*group, *counts), strict=True))
    if "day" in row:
        row["day"] = _date(row["day"])
    if "hour" in row:
        row["hour"] = f"{_date(row['hour'] // 24)}T{row['hour'] % 24:02}:00Z"
    if not row["estimated_tokens"]:
        del row["estimated_tokens"]
    return {key: None if value == "" else value for key, value in row.items()}


@lru_cache(maxsize=1024)
def _date(day: int) -> str:
    return datetime.fromtimestamp(day * 86400, UTC).date().isoformat()
