"""JSON Lines: one object on each line, whose keys are the columns."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from app.features.batch.formats.answered import Answered
from app.features.batch.formats.text import checked_encoding
from app.features.batch.table import (
    BatchError,
    Formatted,
    ReadOptions,
    Row,
    Table,
    free_name,
    text_of,
)

MAX_COLUMNS = 16_000


def read(path: Path, options: ReadOptions) -> Table:
    if not options.has_header:
        raise BatchError("JSON Lines has keys and no header; leave out --no-header")
    encoding = checked_encoding(path, options)

    def lines() -> Iterator[tuple[int, str, dict[str, Any] | None]]:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if line := line.strip().lstrip("\ufeff"):
                    yield number, line, _object_in(line)

    keys: dict[str, None] = {}
    length = unreadable = 0
    for _, line, found in lines():
        if not length and (line == "{" or line.startswith("[")):
            raise BatchError("this is one JSON document; JSON Lines has one object on each line")
        length, unreadable = length + 1, unreadable + (found is None)
        keys |= dict.fromkeys(found or ())
        if len(keys) > MAX_COLUMNS:
            raise BatchError(f"its objects have over {MAX_COLUMNS:,} different keys")
    # A line that is no object is kept in a column of its own.
    columns = [*keys, free_name("unreadable_line", [*keys])] if unreadable else [*keys]

    def rows() -> Iterator[Row]:
        for number, line, found in lines():
            if found is None:
                yield Row([None] * len(keys) + [line], f"line {number} is not a JSON object")
            else:
                yield Row([found.get(column) for column in columns], source=line)

    return Table(columns, rows, length)


def write(path: Path, columns: list[str], rows: Iterable[Answered]) -> None:
    keys: list[str] = []
    for column in columns:  # a table may have a name twice, or none
        is_usable = column and column not in keys
        keys.append(column if is_usable else free_name(column or "column", keys + columns))
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for row, response, error in rows:
            results = _dump(dict(zip(keys[-2:], (response, error), strict=True)))
            cells = zip(keys, columns, map(_json_value, row.cells), strict=False)
            # A sheet's empty margin is no column.
            source = row.source or _dump(
                {key: cell for key, name, cell in cells if name or cell not in (None, "")}
            )
            opening = source[:-1].rstrip()
            file.write(f"{opening}{'' if opening == '{' else ', '}{results[1:]}\n")


def _object_in(line: str) -> dict[str, Any] | None:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _json_value(cell: object) -> object:
    if not isinstance(cell, Formatted):
        return cell
    is_plain_number = isinstance(cell.value, int | float) and text_of(cell) == text_of(cell.value)
    return cell.value if is_plain_number else text_of(cell)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
