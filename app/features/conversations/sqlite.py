"""Conversations in one SQLite file."""

import sqlite3
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

from msgspec.structs import replace

from app.features.conversations.store import ConversationKey, Head, StoreError, Turn, decode, encode
from app.storage.database import Database, Format

FORMAT = 1
_PRUNED_AT_ONCE = 200
_SCHEMA = (
    """CREATE TABLE conversations (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL,
        owner TEXT NOT NULL,
        updated INTEGER NOT NULL UNIQUE,
        turns INTEGER NOT NULL,
        head TEXT NOT NULL,
        UNIQUE (id, owner)
    )""",
    "CREATE INDEX by_owner ON conversations (owner, updated)",
    """CREATE TABLE turns (
        conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
        position INTEGER NOT NULL,
        turn TEXT NOT NULL,
        UNIQUE (conversation, position)
    )""",
)
_BY_KEY = "FROM conversations WHERE owner = ? AND id = ?"


class SqliteStore:
    def __init__(self, path: Path):
        self._db = Database(
            path, Format(b"Corl", FORMAT, _SCHEMA, "conversations.path"), StoreError
        )
        self.problem = ""

    async def load(self, key: ConversationKey) -> tuple[Head, list[Turn]] | None:
        def load(db: sqlite3.Connection) -> tuple[Head, list[Turn]] | None:
            if (row := db.execute(f"SELECT number, head {_BY_KEY}", key).fetchone()) is None:
                return None
            query = "SELECT turn FROM turns WHERE conversation = ? ORDER BY position"
            turns = [decode(turn, Turn) for (turn,) in db.execute(query, row[:1])]
            return decode(row[1], Head), turns

        return await self._db.read(load, None)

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

        try:
            is_stored, self.problem = await self._db.write(append), ""
        except StoreError as error:
            self.problem = str(error)
            raise
        return is_stored

    async def delete(self, key: ConversationKey) -> bool:
        return await self._db.delete(
            lambda db: db.execute(f"DELETE {_BY_KEY}", key).rowcount > 0, False
        )

    async def page(self, owner: str | None, before: int | None, limit: int) -> list[Head]:
        query, values = _older("head", owner, before or 2**62, limit)
        return await self._db.read(
            lambda db: [decode(h, Head) for (h,) in db.execute(query, values)], []
        )

    async def owners(self, conversation_id: str) -> list[str]:
        query = "SELECT owner FROM conversations WHERE id = ? ORDER BY owner"
        return await self._db.read(
            lambda db: [o for (o,) in db.execute(query, [conversation_id])], []
        )

    async def prune(self, owner: str | None, before: int) -> int:
        older, values = _older("number", owner, before, _PRUNED_AT_ONCE)
        query, total = f"DELETE FROM conversations WHERE number IN ({older})", 0
        # A few at a time, so that turns are stored in between.
        while deleted := await self._db.delete(lambda db: db.execute(query, values).rowcount, 0):
            total += deleted
        return total

    def hold(self, key: ConversationKey) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def back_up(self, target: Path) -> bool:
        return await self._db.back_up(target)

    async def close(self) -> None:
        await self._db.close()


def _older(column: str, owner: str | None, before: int, limit: int) -> tuple[str, list[object]]:
    whose, owners = ("", []) if owner is None else ("owner = ? AND", [owner])
    query = f"SELECT {column} FROM conversations WHERE {whose} updated < ?"
    return f"{query} ORDER BY updated DESC LIMIT ?", [*owners, before, limit]
