"""One SQLite file with a format version. All disk work is done by one thread of its own."""

import asyncio
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

_RESERVE = 2**19
"""Deleting needs room too, so a file of this size is kept to give up when the disk is full."""
_SETTINGS = (
    *("journal_mode = WAL", "synchronous = FULL", "foreign_keys = 1", "secure_delete = 1"),
    "wal_autocheckpoint = 32",  # in pages, well within the reserve
)
_QUICK_SETTINGS = ("journal_mode = WAL", "synchronous = NORMAL", "secure_delete = FAST")
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_CANNOT_WRITE = (*_NO_ROOM, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


class Format(NamedTuple):
    application_id: bytes
    version: int
    schema: Sequence[str]
    setting: str
    """The one that names the file."""
    is_precious: bool = True
    """If not, a power cut may lose its last writes, and it is too large to check at each start."""


class _Unusable(Exception):
    """Its text completes a sentence that begins with the file's path."""


class Database:
    def __init__(self, path: Path, format: Format, error: Callable[[str], Exception]):
        """`error` makes what is raised, from a text that names the file and the cause."""
        self._error = error
        self._path = path
        self._reserve = path.with_name(f"{path.name}-reserve")
        self._format = format
        self._thread = ThreadPoolExecutor(1, path.name)
        self._connection: sqlite3.Connection | None = None
        self._found_sound: dict[str, tuple[int, int]] = {}
        """The file's time and size when a table, or the whole, last passed its check."""

    async def read(self, work: Work[T], if_absent: T, table: str = "") -> T:
        """Works on a full or read-only disk too, and creates nothing.

        If it reads only one `table`, damage to the rest of the file does not stop it.
        """

        def read(run: Callable[[Work[T]], T]) -> T:
            if not self._exists():
                return if_absent
            with suppress(sqlite3.Error, OSError, _Unusable):
                return run(work)
            self._disconnect()
            with self._inspected(table) as db:
                return if_absent if _is_empty(db) else work(db)

        return await self._submit(read)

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
                if error.sqlite_errorcode & 0xFF not in _NO_ROOM:
                    raise
            self._reserve.unlink(missing_ok=True)
            self._connect().execute("PRAGMA secure_delete = FAST")  # blanking would need room
            try:
                return run(work)
            finally:
                self._disconnect()  # which empties the write-ahead log, and so frees its room

        return await self._submit(delete)

    async def checkpoint(self) -> None:
        """Moves all changes from the write-ahead log into the file, which people copy alone."""

        def checkpoint(db: sqlite3.Connection) -> None:
            if db.execute("PRAGMA wal_checkpoint(FULL)").fetchone()[0]:
                raise _Unusable("is being held by another program")

        await self.write(checkpoint)

    async def back_up(self, target: Path) -> bool:
        """Writes one consistent file, or leaves `target` as it was. False if there is no source."""
        partial = target.with_name(f"{target.name}.partial")

        def back_up(_: object) -> bool:
            if not self._exists():
                return False
            with self._inspected() as db:
                if _is_empty(db):
                    raise _Unusable("is empty, so it must not replace a backup")
                try:
                    partial.unlink(missing_ok=True)
                    partial.touch(mode=0o600)
                    with closing(sqlite3.connect(partial)) as copy:
                        db.backup(copy)
                        copy.execute("PRAGMA journal_mode = DELETE")
                    for suffix in ("-wal", "-shm"):  # they would be applied to the new file
                        target.with_name(target.name + suffix).unlink(missing_ok=True)
                    partial.replace(target)
                except (sqlite3.Error, OSError) as error:
                    partial.unlink(missing_ok=True)
                    raise _Unusable(f"was not copied to {target} ({_cause(error)})") from None
            return True

        return await self._submit(back_up)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)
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
            except _Unusable as problem:
                raise self._error(f"{self._path} {problem}") from None
            except (sqlite3.Error, OSError) as error:
                self._disconnect()  # the next use inspects the file again before it writes
                raise self._error(f"{self._path} cannot be used ({_cause(error)})") from None

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, guarded)
        finally:
            abandoned.set()

    def _exists(self) -> bool:
        """A link to a disk that is not mounted is a file that cannot be read, not an absent one."""
        return self._connection is not None or self._path.exists() or self._path.is_symlink()

    def _connect(self) -> sqlite3.Connection:
        if self._connection:
            return self._connection
        if not self._exists():
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
        with self._inspected() as found:
            is_new = _is_empty(found)
        if is_new:
            self._path.chmod(0o600)  # SQLite gives its side files the same mode
        db = self._connection = sqlite3.connect(self._path, isolation_level=None)
        for setting in _SETTINGS if self._format.is_precious else _QUICK_SETTINGS:
            _execute_patiently(db, f"PRAGMA {setting}")
        if is_new:
            self._create(db)
        return db

    def _create(self, db: sqlite3.Connection) -> None:
        application_id, version, schema, *_ = self._format
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("PRAGMA user_version").fetchone()[0]:  # another process may have won
                for statement in schema:
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {int.from_bytes(application_id)}")
                db.execute(f"PRAGMA user_version = {version}")

    @contextmanager
    def _inspected(self, table: str = "") -> Iterator[sqlite3.Connection]:
        """A read-only connection, so that a refused file stays as it was."""
        stat = self._path.stat()
        with closing(_open_to_read(self._path)) as db:
            if not _is_empty(db):
                if _pragma(db, "application_id") != int.from_bytes(self._format.application_id):
                    raise _Unusable(f"is another program's database; set {self._format.setting}")
                if (version := _pragma(db, "user_version")) > self._format.version:
                    raise _Unusable(f"has format {version}, from a newer Corral; upgrade this one")
                is_unchanged = self._found_sound.get(table) == (stat.st_mtime_ns, stat.st_size)
                is_trusted = is_unchanged or not self._format.is_precious
                if not is_trusted and _pragma(db, f"quick_check({table or 1})") != "ok":
                    raise _Unusable("is damaged; restore it from a backup, or move it away")
                self._found_sound[table] = (stat.st_mtime_ns, stat.st_size)
            yield db

    def _keep_reserve(self) -> None:
        with suppress(OSError):
            if not self._reserve.exists() and shutil.disk_usage(self._path).free > 1.5 * _RESERVE:
                self._reserve.touch(mode=0o600)
                self._reserve.write_bytes(bytes(_RESERVE))

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _open_to_read(path: Path) -> sqlite3.Connection:
    """In a transaction, so that all that it reads is from one moment."""

    def begin(query: str, locking: str = "NORMAL") -> sqlite3.Connection:
        db = sqlite3.connect(f"{path.resolve().as_uri()}?{query}", uri=True)
        try:
            db.execute(f"PRAGMA locking_mode = {locking}")
            db.execute("BEGIN")
            _pragma(db, "schema_version")
        except sqlite3.Error:
            db.close()
            raise
        return db

    try:
        return begin("mode=ro")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF not in _CANNOT_WRITE:
            raise
    # Even a reader needs a shared-memory file, which a full or read-only disk refuses. These two
    # ways need none, but an immutable file's write-ahead log would be ignored.
    log = Path(f"{path.resolve()}-wal")
    if log.exists() and log.stat().st_size:
        return begin("mode=ro&vfs=unix-none", locking="EXCLUSIVE")
    return begin("immutable=1")


def _is_empty(db: sqlite3.Connection) -> bool:
    names = ("application_id", "user_version", "schema_version")
    return not any(_pragma(db, name) for name in names)


def _pragma(db: sqlite3.Connection, name: str) -> Any:
    return _execute_patiently(db, f"PRAGMA {name}").fetchone()[0]


def _cause(error: Exception) -> object:
    return error.strerror if isinstance(error, OSError) else error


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
