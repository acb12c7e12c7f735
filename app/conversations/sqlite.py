"""Conversations in one SQLite file. All disk work is done by one thread of its own."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, closing, nullcontext
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from app.conversations.store import ConversationKey, Head, StoreError, Turn, decode, encode

T = TypeVar("T")

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"Corl")
_PRUNED_AT_ONCE = 200
_SCHEMA = f"""
BEGIN;
CREATE TABLE conversations (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    owner TEXT NOT NULL,
    updated INTEGER NOT NULL UNIQUE,
    turns INTEGER NOT NULL,
    head TEXT NOT NULL,
    UNIQUE (id, owner)
);
CREATE INDEX by_owner ON conversations (owner, updated);
CREATE TABLE turns (
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    position INTEGER NOT NULL,
    turn TEXT NOT NULL,
    UNIQUE (conversation, position)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_BY_KEY = "FROM conversations WHERE owner = ? AND id = ?"


class SqliteStore:
    def __init__(self, path: Path):
        self._path = path
        self._thread = ThreadPoolExecutor(1, "conversations")
        self._connection: sqlite3.Connection | None = None

    async def load(self, key: ConversationKey) -> tuple[Head, list[Turn]] | None:
        def load(db: sqlite3.Connection) -> tuple[Head, list[Turn]] | None:
            if (row := db.execute(f"SELECT number, head {_BY_KEY}", key).fetchone()) is None:
                return None
            query = "SELECT turn FROM turns WHERE conversation = ? ORDER BY position"
            return decode(row[1], Head), [
                decode(turn, Turn) for (turn,) in db.execute(query, row[:1])
            ]

        return await self._run(load, None)

    async def append(self, head: Head, turns: Sequence[Turn]) -> bool:
        def append(db: sqlite3.Connection) -> bool:
            db.execute("BEGIN IMMEDIATE")
            (stored,) = db.execute(f"SELECT turns {_BY_KEY}", head.key).fetchone() or (0,)
            if stored + len(turns) != head.turns:
                return False
            updated = head.updated
            while db.execute("SELECT 1 FROM conversations WHERE updated = ?", [updated]).fetchone():
                updated += 1
            db.execute(
                "INSERT INTO conversations (owner, id, updated, turns, head) VALUES (?, ?, ?, ?, ?)"
                " ON CONFLICT (id, owner) DO UPDATE"
                " SET updated = excluded.updated, turns = excluded.turns, head = excluded.head",
                (*head.key, updated, head.turns, encode(replace(head, updated=updated))),
            )
            (number,) = db.execute(f"SELECT number {_BY_KEY}", head.key).fetchone()
            rows = [(number, at, encode(turn)) for at, turn in enumerate(turns, stored)]
            db.executemany("INSERT INTO turns VALUES (?, ?, ?)", rows)
            return True

        return await self._run(append, False, creates=True)

    async def delete(self, key: ConversationKey) -> bool:
        return await self._run(lambda db: db.execute(f"DELETE {_BY_KEY}", key).rowcount > 0, False)

    async def page(self, owner: str | None, before: int | None, limit: int) -> list[Head]:
        query, values = _older("head", owner, before or 2**62, limit)
        return await self._run(
            lambda db: [decode(h, Head) for (h,) in db.execute(query, values)], []
        )

    async def owners(self, conversation_id: str) -> list[str]:
        query = "SELECT owner FROM conversations WHERE id = ? ORDER BY owner"
        return await self._run(lambda db: [o for (o,) in db.execute(query, [conversation_id])], [])

    async def prune(self, owner: str | None, before: int) -> int:
        older, values = _older("number", owner, before, _PRUNED_AT_ONCE)
        query, total = f"DELETE FROM conversations WHERE number IN ({older})", 0
        # A few at a time, so that turns are stored in between.
        while deleted := await self._run(lambda db: db.execute(query, values).rowcount, 0):
            total += deleted
        return total

    def hold(self, key: ConversationKey) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    async def _run(
        self, work: Callable[[sqlite3.Connection], T], if_absent: T, creates: bool = False
    ) -> T:
        abandoned = threading.Event()

        def transaction() -> T:
            try:
                if self._connection is None and not creates and not self._path.exists():
                    return if_absent
                self._connection = self._connection or _open(self._path)
                with self._connection:
                    result = work(self._connection)
                    if abandoned.is_set():  # its caller has failed, so it must leave no trace
                        self._connection.rollback()
                    return result
            except (sqlite3.Error, OSError) as error:
                self._disconnect()  # the next use inspects the file again before it writes
                cause = error.strerror if isinstance(error, OSError) else error
                raise StoreError(f"{self._path} cannot be used ({cause})") from None

        try:
            return await asyncio.wrap_future(self._thread.submit(transaction))
        finally:
            abandoned.set()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _older(column: str, owner: str | None, before: int, limit: int) -> tuple[str, list[object]]:
    whose, owners = ("", []) if owner is None else ("owner = ? AND", [owner])
    query = f"SELECT {column} FROM conversations WHERE {whose} updated < ?"
    return f"{query} ORDER BY updated DESC LIMIT ?", [*owners, before, limit]


def _open(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    is_new = _inspect(path)
    db = sqlite3.connect(path, isolation_level=None)
    if is_new:
        path.chmod(0o600)  # SQLite gives its side files the same mode
    for setting in (
        "journal_mode = WAL",
        "synchronous = FULL",
        "foreign_keys = 1",
        "secure_delete = 1",
    ):
        db.execute(f"PRAGMA {setting}")
    if is_new:
        db.executescript(_SCHEMA)
    return db


def _inspect(path: Path) -> bool:
    """Read-only, so that a file that is refused stays as it was. Returns whether it is empty."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db:
        application, version, changes, soundness = (
            db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "schema_version", "quick_check(1)")
        )
    if application == version == changes == 0:
        return True
    if application != _APPLICATION_ID:
        raise StoreError(f"{path} is another program's database; set conversations.path")
    if version > FORMAT:
        raise StoreError(f"{path} has format {version}, from a newer Corral; upgrade this one")
    if soundness != "ok":
        raise StoreError(f"{path} is damaged; restore it from a backup, or move it away")
    return False
