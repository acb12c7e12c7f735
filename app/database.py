"""One SQLite file with a format version. All disk work is done by one thread of its own."""

import asyncio
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

_RESERVE = 2**19
"""Deleting needs room too, so a file of this size is kept to give up when the disk is full."""
_SETTINGS = (
    *("journal_mode = WAL", "synchronous = FULL", "foreign_keys = 1", "secure_delete = 1"),
    "wal_autocheckpoint = 32",  # in pages, well within the reserve
)


class Format(NamedTuple):
    application_id: bytes
    version: int
    schema: Sequence[str]
    setting: str
    """The one that names the file."""


class Database:
    def __init__(self, path: Path, format: Format, error: Callable[[str], Exception]):
        """`error` makes what is raised, from a text that names the file and the cause."""
        self._error = error
        self._path = path
        self._reserve = path.with_name(f"{path.name}-reserve")
        self._format = format
        self._thread = ThreadPoolExecutor(1, path.name)
        self._connection: sqlite3.Connection | None = None

    async def read(self, work: Work[T], if_absent: T) -> T:
        """A file that does not exist is not created."""
        return await self._submit(lambda run: run(work) if self._exists() else if_absent)

    async def write(self, work: Work[T]) -> T:
        """One transaction, if `work` begins one."""

        def write(run: Callable[[Work[T]], T]) -> T:
            result = run(work)
            self._keep_reserve()
            return result

        return await self._submit(write)

    async def delete(self, work: Work[T], if_absent: T) -> T:
        """Works on a full disk too."""

        def delete(run: Callable[[Work[T]], T]) -> T:
            try:
                return run(work) if self._exists() else if_absent
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                    raise
            self._reserve.unlink(missing_ok=True)
            self._connect().execute("PRAGMA secure_delete = FAST")  # blanking would need room
            try:
                return run(work)
            finally:
                self._disconnect()  # which empties the write-ahead log, and so frees its room

        return await self._submit(delete)

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    async def _submit(self, job: Callable[[Callable[[Work[T]], T]], T]) -> T:
        abandoned = threading.Event()

        def run(work: Work[T]) -> T:
            with self._connect() as db:
                result = work(db)
                if abandoned.is_set():  # its caller has failed, so it must leave no trace
                    db.rollback()
                return result

        def guarded() -> T:
            try:
                return job(run)
            except (sqlite3.Error, OSError) as error:
                self._disconnect()  # the next use inspects the file again before it writes
                cause = error.strerror if isinstance(error, OSError) else error
                raise self._error(f"{self._path} cannot be used ({cause})") from None

        try:
            return await asyncio.wrap_future(self._thread.submit(guarded))
        finally:
            abandoned.set()

    def _exists(self) -> bool:
        return self._connection is not None or self._path.exists()

    def _connect(self) -> sqlite3.Connection:
        if self._connection:
            return self._connection
        if not self._path.exists():
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
        if is_new := self._inspect():
            self._path.chmod(0o600)  # SQLite gives its side files the same mode
        db = self._connection = sqlite3.connect(self._path, isolation_level=None)
        for setting in _SETTINGS:
            _execute_patiently(db, f"PRAGMA {setting}")
        if is_new:
            self._create(db)
        return db

    def _create(self, db: sqlite3.Connection) -> None:
        application_id, version, schema, _ = self._format
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("PRAGMA user_version").fetchone()[0]:  # another process may have won
                for statement in schema:
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {int.from_bytes(application_id)}")
                db.execute(f"PRAGMA user_version = {version}")

    def _inspect(self) -> bool:
        """Read-only, so that a refused file stays as it was. Returns whether it is empty."""
        path = self._path
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db:
            db.execute("BEGIN")
            application, version, changes, soundness = (
                _execute_patiently(db, f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "schema_version", "quick_check(1)")
            )
        if application == version == changes == 0:
            return True
        if application != int.from_bytes(self._format.application_id):
            raise self._error(f"{path} is another program's database; set {self._format.setting}")
        if version > self._format.version:
            advice = "upgrade this one"
            raise self._error(f"{path} has format {version}, from a newer Corral; {advice}")
        if soundness != "ok":
            raise self._error(f"{path} is damaged; restore it from a backup, or move it away")
        return False

    def _keep_reserve(self) -> None:
        with suppress(OSError):
            if not self._reserve.exists() and shutil.disk_usage(self._path).free > 1.5 * _RESERVE:
                self._reserve.touch(mode=0o600)
                self._reserve.write_bytes(bytes(_RESERVE))

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _execute_patiently(db: sqlite3.Connection, statement: str) -> sqlite3.Cursor:
    """SQLite does not wait for a lock while another process switches the file to WAL."""
    for _ in range(20):
        try:
            return db.execute(statement)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_READONLY_")):
                raise
        time.sleep(0.02)
    return db.execute(statement)
