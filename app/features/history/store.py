"""History in a SQLite file of its own, so that its bulk is never in the way of keys and usage."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from app.features.history.records import Record
from app.storage.database import Database, Format
from app.storage.state import StateError

FORMAT = 1
MOST_REQUESTS = 2_000_000
STATES = ("seen", "busy", "loading", "down", "paused", "asleep")
"""The first is all the time for which Corral watched it."""
_INSERTED_AT_ONCE = 64
"""`executemany` would trade the interpreter's lock with the event loop at each row."""
_PRUNED_AT_ONCE = 5000
_LONGEST_IN_THE_WAY = 3600
_SCHEMA = (
    """CREATE TABLE requests (
        number INTEGER PRIMARY KEY, time REAL, id TEXT, client TEXT, user TEXT, model TEXT,
        backend TEXT, step TEXT, failed INTEGER, seconds REAL, waited REAL, record BLOB
    )""",
    # An ID is found by scanning this. An index on random IDs would write a page for each request.
    "CREATE INDEX by_time ON requests (time, id)",
    """CREATE TABLE minutes (
        minute INTEGER, client TEXT, requests INTEGER, failed INTEGER, waited REAL, longest REAL,
        PRIMARY KEY (minute, client)
    ) WITHOUT ROWID""",
    f"""CREATE TABLE lanes (
        minute INTEGER, backend TEXT, {", ".join(f"{each} INTEGER" for each in STATES)},
        PRIMARY KEY (minute, backend)
    ) WITHOUT ROWID""",
)
_ADD_TO_MINUTES = """
    INSERT INTO minutes
    SELECT CAST(time / 60 AS INTEGER), client, count(), sum(failed), sum(waited), max(waited)
    FROM requests WHERE number > ? AND step = '' GROUP BY 1, 2
    ON CONFLICT DO UPDATE SET
        requests = requests + excluded.requests, failed = failed + excluded.failed,
        waited = waited + excluded.waited, longest = max(longest, excluded.longest)"""
_ADD_TO_LANES = (
    f"INSERT INTO lanes VALUES (?, ?{', ?' * len(STATES)}) ON CONFLICT DO UPDATE SET "
    + (", ".join(f"{each} = {each} + excluded.{each}" for each in STATES))
)
_SUCCESSES = ("ok", "skipped")
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Record).decode

Lanes = Mapping[tuple[int, str], Counter[str]]
"""For a minute and a backend, the seconds that it spent in each state."""


class Search(NamedTuple):
    since: float = 0
    until: float = float("inf")
    id: str | None = None
    client: str | None = None
    user: str | None = None
    models: tuple[str, str, str] | None = None
    """The spellings of one name, since a refused request has only its client's."""
    is_failed: bool = False
    is_slowest_first: bool = False
    after: tuple[float, int] | None = None
    """Where the page before ended."""
    limit: int = 100


def history_file(state_file: Path) -> Path:
    return state_file.with_name(f"{state_file.stem}-history.db")


class HistoryStore:
    def __init__(self, state_file: Path):
        format = Format(b"CorH", FORMAT, _SCHEMA, "state.path", is_precious=False)
        self._db = Database(history_file(state_file), format, StateError)

    async def add(self, records: Iterable[Record], lanes: Lanes) -> None:
        """The records may be made as they are read, which is in the file's own thread."""
        remaining = iter(records)

        def add(db: sqlite3.Connection) -> None:
            db.execute("BEGIN IMMEDIATE")
            (last,) = db.execute("SELECT coalesce(max(number), 0) FROM requests").fetchone()
            while some := [*map(_row, islice(remaining, _INSERTED_AT_ONCE))]:
                marks = ", ".join([f"(NULL{', ?' * len(some[0])})"] * len(some))
                db.execute(f"INSERT INTO requests VALUES {marks}", [*chain(*some)])
            db.execute(_ADD_TO_MINUTES, [last])
            rows = ((*key, *map(each.__getitem__, STATES)) for key, each in lanes.items())
            db.executemany(_ADD_TO_LANES, rows)

        await self._db.write(add)

    async def find(self, search: Search) -> tuple[list[Record], tuple[float, int] | None]:
        """Also returns where the next page starts, if there may be one."""
        order = "seconds" if search.is_slowest_first else "time"
        conditions: dict[str, Any] = {
            "time >= ? AND time < ?": (search.since, search.until),
            "id = ?": search.id and [search.id],
            "client = ?": search.client and [search.client],
            "user = ?": search.user and [search.user],
            "model COLLATE NOCASE IN (?, ?, ?)": search.models,
            "failed = ?": search.is_failed and [True],
            f"({order}, number) < (?, ?)": search.after,
        }
        given = {condition: values for condition, values in conditions.items() if values}
        query = (
            f"SELECT {order}, number, record FROM requests INDEXED BY by_time"
            f" WHERE {' AND '.join(given)} ORDER BY {order} DESC, number DESC LIMIT {search.limit}"
        )
        values = [value for each in given.values() for value in each]
        rows = await self._all(query, values)
        return [_decode(e[2]) for e in rows], rows[-1][:2] if len(rows) == search.limit else None

    async def ahead_of(self, record: Record) -> Counter[str]:
        """By client, the requests that got their slots before it, and held them as it waited.

        Other models have slots of their own, so they count only if its own model had no request.
        """
        query = """
            SELECT client, sum(model = ?3), count(DISTINCT id) FROM requests
            WHERE time BETWEEN ?1 - ?5 AND ?2 AND time + seconds > ?1 AND time + waited < ?2
                AND (model = ?3 OR backend = ?4) AND backend != '' AND (time, id) != (?1, ?6)
            GROUP BY client"""
        served_at = record.time + record.wake_seconds + record.queue_seconds
        values = [record.time, served_at, record.model, record.backend, _LONGEST_IN_THE_WAY]
        rows = await self._all(query, [*values, record.id])
        same_model = +Counter({client: count for client, count, _ in rows})
        return same_model or Counter({client: count for client, _, count in rows})

    async def traffic(self, first: int, step: int, client: str | None) -> list[Any]:
        """For each step from the first minute: requests, failures, their waits, and the longest."""
        query = """
            SELECT (minute - ?1) / ?2, sum(requests), sum(failed), sum(waited), max(longest)
            FROM minutes WHERE minute >= ?1 AND (?3 IS NULL OR client = ?3) GROUP BY 1"""
        return await self._all(query, [first, step, client])

    async def lanes(self, first: int, step: int) -> list[Any]:
        sums = ", ".join(f"sum({each})" for each in STATES)
        query = f"SELECT (minute - ?1) / ?2, backend, {sums} FROM lanes WHERE minute >= ?1"
        return await self._all(f"{query} GROUP BY 1, 2", [first, step])

    async def newest_before(self, date: float) -> float | None:
        rows = await self._all("SELECT max(time) FROM requests WHERE time < ?", [date])
        return rows[0][0] if rows else None

    async def prune(self, before: float) -> None:
        """A few at a time, so that new ones are stored in between."""
        oldest = (
            "time < ?1",
            "number <= (SELECT max(number) FROM requests) - ?2",
        )

        def prune(db: sqlite3.Connection) -> int:
            for table in ("minutes", "lanes"):
                db.execute(f"DELETE FROM {table} WHERE minute < ?", [before / 60 - 1])
            return sum(
                db.execute(
                    "DELETE FROM requests WHERE number IN"
                    f" (SELECT number FROM requests WHERE {each} LIMIT ?3)",
                    [before, MOST_REQUESTS, _PRUNED_AT_ONCE],
                ).rowcount
                for each in oldest
            )

        while await self._db.delete(prune, 0):
            pass

    async def close(self) -> None:
        await self._db.close()

    async def _all(self, query: str, values: list[Any]) -> list[Any]:
        return await self._db.read(lambda db: db.execute(query, values).fetchall(), [])


def _row(each: Record) -> tuple[object, ...]:
    waited, failed = each.queue_seconds + each.wake_seconds, each.outcome not in _SUCCESSES
    names = each.id, each.client, each.user, each.model, each.backend, each.step
    return each.time, *names, failed, each.seconds, waited, _encode(each)
