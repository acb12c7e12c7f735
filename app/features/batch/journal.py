"""The results so far, in a SQLite file beside the output, so that a run can carry on."""

import json
import sqlite3
from collections.abc import Callable, Mapping
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple

from app.features.batch.table import BatchError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"CorB")
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE outputs (digest TEXT PRIMARY KEY);
CREATE TABLE results (row INTEGER PRIMARY KEY, response TEXT, error TEXT);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Result(NamedTuple):
    response: str | list[float] | None = None
    error: str | None = None


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


class Journal:
    def __init__(self, output: Path):
        self._output = output
        self.path = output.with_name(f"{output.name}.progress")
        if output.exists() and not self.path.exists():
            raise BatchError(f"{output} exists already; remove it, or choose another --output")
        self._db = sqlite3.connect(self.path, isolation_level=None, timeout=0)
        try:
            self._open()
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        has_results = self._db.execute("SELECT 1 FROM results LIMIT 1").fetchone()
        self._db.close()
        if not has_results:
            self.path.unlink()

    def adopt(self, facts: Mapping[str, str]) -> None:
        """Refuses to go on from answers that were about anything else."""
        known = dict(self._db.execute("SELECT name, value FROM facts"))
        changed = [name for name, value in facts.items() if known.get(name, value) != value]
        if changed and self.answered():
            raise BatchError(
                f"the {' and '.join(changed)} changed since the run in {self.path}; choose another"
                f" --output, or remove that file and {self._output} to start again"
            )
        self._check_output_is_ours()
        if changed:  # the errors were another job's
            self._db.execute("UPDATE results SET error = NULL")
        self._db.executemany("REPLACE INTO facts VALUES (?, ?)", facts.items())

    def answered(self) -> int:
        return int(self._db.execute("SELECT count(response) FROM results").fetchone()[0])

    def result(self, row: int) -> Result:
        query = "SELECT response, error FROM results WHERE row = ?"
        found = self._db.execute(query, [row]).fetchone() or ()
        return Result(*(value and json.loads(value) for value in found))

    def record(self, row: int, result: Result) -> None:
        values = (None if value is None else json.dumps(value) for value in result)
        self._db.execute("REPLACE INTO results VALUES (?, ?, ?)", (row, *values))

    def publish(self, write: Callable[[Path], None]) -> None:
        """The output appears whole or not at all."""
        partial = self.path.with_name(f"{self.path.name}-output")
        try:
            write(partial)
            self._check_output_is_ours()
            self._db.execute("REPLACE INTO outputs VALUES (?)", [digest_of(partial)])
            partial.replace(self._output)
        finally:
            partial.unlink(missing_ok=True)

    def _check_output_is_ours(self) -> None:
        query = "SELECT 1 FROM outputs WHERE digest = ?"
        if (
            self._output.exists()
            and not self._db.execute(query, [digest_of(self._output)]).fetchone()
        ):
            raise BatchError(f"{self._output} was edited or replaced; move it away, and run again")

    def _open(self) -> None:
        try:
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            application, version, changes = (
                self._db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "schema_version")
            )
            if changes and application != _APPLICATION_ID:
                raise BatchError(f"{self.path} is not Corral's; choose another --output")
            if version > FORMAT:
                raise BatchError(f"{self.path} is from a newer Corral; upgrade this one")
            # This survives any kill without waiting for the disk. A power cut may cost some rows.
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            self._db.executescript("BEGIN EXCLUSIVE; COMMIT" if changes else _SCHEMA)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise BatchError(f"another run is writing {self._output}") from None
            raise BatchError(f"{self.path} cannot be used ({error}); move it away") from None
