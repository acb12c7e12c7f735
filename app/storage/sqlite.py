"""State in one SQLite file."""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from app.storage.database import Database, Format
from app.storage.state import COUNTS, FORMAT, Counts, Group, Spender, StateError, UsageKey

_SCHEMA = (
    """CREATE TABLE documents (
        kind TEXT, name TEXT, document TEXT NOT NULL, PRIMARY KEY (kind, name)
    ) WITHOUT ROWID""",
    """CREATE TABLE usage (
        hour INTEGER, client TEXT, user TEXT, model TEXT, backend TEXT,
        requests INTEGER, prompt_tokens INTEGER, completion_tokens INTEGER,
        estimated_tokens INTEGER,
        PRIMARY KEY (hour, client, user, model, backend)
    ) WITHOUT ROWID""",
    """CREATE TABLE spent (
        day INTEGER, client TEXT, user TEXT, tokens INTEGER, PRIMARY KEY (day, client, user)
    ) WITHOUT ROWID""",
)
_ADD_USAGE = (
    "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
    + ", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)
)
_ADD_SPENT = (
    "INSERT INTO spent VALUES (?, ?, ?, ?)"
    " ON CONFLICT DO UPDATE SET tokens = tokens + excluded.tokens"
)
_LAST_HOUR_OF_PAGE = "SELECT hour FROM usage WHERE hour >= ? ORDER BY hour LIMIT 1 OFFSET 2500"
_NO_END = 2**62
_COLUMNS = {
    "client": "client",
    "user": "user",
    "model": "model",
    "backend": "backend",
    "day": "hour / 24",
    "hour": "hour",
}

_Page = list[tuple[Group, Counts]]


class SqliteState:
    def __init__(self, path: Path):
        self._db = Database(path, Format(b"CorS", FORMAT, _SCHEMA, "state.path"), StateError)

    async def documents(self, kind: str) -> dict[str, str]:
        query = "SELECT name, document FROM documents WHERE kind = ?"
        return await self._db.read(lambda db: dict(db.execute(query, [kind])), {}, "documents")

    async def put(self, kind: str, name: str, document: str, only_if_new: bool = False) -> bool:
        conflict = "IGNORE" if only_if_new else "REPLACE"
        query = f"INSERT OR {conflict} INTO documents VALUES (?, ?, ?)"
        return await self._db.write(
            lambda db: db.execute(query, (kind, name, document)).rowcount > 0
        )

    async def replace(self, kind: str, name: str, old: str, new: str) -> bool:
        query = "UPDATE documents SET document = ? WHERE kind = ? AND name = ? AND document = ?"
        return await self._db.write(
            lambda db: db.execute(query, (new, kind, name, old)).rowcount > 0
        )

    async def delete(self, kind: str, name: str) -> bool:
        query = "DELETE FROM documents WHERE kind = ? AND name = ?"
        return await self._db.delete(lambda db: db.execute(query, (kind, name)).rowcount > 0, False)

    async def flush(self) -> None:
        await self._db.checkpoint()

    async def back_up(self, target: Path) -> bool:
        return await self._db.back_up(target)

    async def add_usage(
        self, batch: str, usage: Mapping[UsageKey, Counts], spent: Mapping[Spender, int]
    ) -> None:
        def add(db: sqlite3.Connection) -> None:
            db.execute("BEGIN IMMEDIATE")
            db.executemany(_ADD_USAGE, ((*key, *counts) for key, counts in usage.items()))
            db.executemany(_ADD_SPENT, ((*key, tokens) for key, tokens in spent.items()))

        await self._db.write(add)

    async def usage(
        self, since_hour: int, by: Sequence[str], client: str | None
    ) -> AsyncIterator[Sequence[tuple[Group, Counts]]]:
        groups = ", ".join(_COLUMNS[name] for name in by)
        # sum() would fail for ever on a count near 2**63, which earlier releases could store.
        sums = ", ".join(f"CAST(total({name}) AS INTEGER)" for name in COUNTS)
        query = (
            f"SELECT {groups}, {sums} FROM usage"
            f" WHERE hour BETWEEN ?1 AND ?2 AND (?3 IS NULL OR client = ?3) GROUP BY {groups}"
        )

        def read_page(first: int, db: sqlite3.Connection) -> tuple[int, _Page]:
            (last,) = db.execute(_LAST_HOUR_OF_PAGE, [first]).fetchone() or (_NO_END,)
            rows = db.execute(query, (first, last, client))
            return last, [(row[: len(by)], row[len(by) :]) for row in rows]

        last = since_hour - 1
        while last != _NO_END:
            last, page = await self._db.read(partial(read_page, last + 1), (_NO_END, _Page()))
            yield page

    async def last_hour_used(self, before_hour: int) -> int | None:
        query = "SELECT max(hour) FROM usage WHERE hour < ?"
        return await self._db.read(lambda db: db.execute(query, [before_hour]).fetchone()[0], None)

    async def spent(self, day: int) -> Counter[Spender]:
        def read(db: sqlite3.Connection) -> Counter[Spender]:
            rows = db.execute("SELECT * FROM spent WHERE day = ?", [day])
            return Counter({Spender(*row[:3]): row[3] for row in rows})

        return await self._db.read(read, Counter(), "spent")

    async def prune_usage(self, before_hour: int, today: int) -> None:
        def prune(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM usage WHERE hour < ?", [before_hour])
            db.execute("DELETE FROM spent WHERE day < ?", [today])

        await self._db.delete(prune, None)

    async def close(self) -> None:
        await self._db.close()
