"""A table, whichever format it came from."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time
from itertools import count
from typing import Any, NamedTuple

from app.settings.templates import as_text

HEADER_WITHIN = 50
"""How many rows from the top the header may be."""


class BatchError(Exception):
    """Stops the run. Its text names the cause and what to do."""


class RowError(Exception):
    """This row has no answer. The others go on."""


class Formatted(NamedTuple):
    """A spreadsheet's number or date, with the format that it is shown in."""

    value: Any
    number_format: str


class Uncomputed(str):
    """A formula that the workbook has no value for."""


@dataclass(slots=True)
class Row:
    cells: list[Any]
    problem: str = ""
    source: str = ""
    """The line, if it is a JSON object, so that it can be written again as it was."""


class Dialect(NamedTuple):
    delimiter: str
    encoding: str
    """The one to write in, so that the program that saved the input reads the output alike."""


@dataclass(slots=True)
class Table:
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    """Reads the file anew at each call, so that no table has to fit in memory."""
    length: int = 0
    dialect: Dialect | None = None


@dataclass(slots=True)
class ReadOptions:
    wanted: Sequence[str] = field(default_factory=list)
    """The columns that the run reads, by which the header is recognised."""
    sheet: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    notify: Callable[[str], None] = print
    """Tells the user of an assumption that was made about the file."""
    has_header: bool = True


def text_of(cell: object) -> str:
    value = cell.value if isinstance(cell, Formatted) else cell
    if isinstance(cell, Formatted) and type(value) is int and value >= 0:
        pattern = re.sub(r'[\\"]', "", cell.number_format.partition(";")[0])
        digits = str(value).zfill(pattern.count("0"))
        if re.fullmatch(r"0[0 -]*", pattern) and len(digits) == pattern.count("0"):
            return pattern.replace("0", "{}").format(*digits)  # a postcode, or the like
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return value.isoformat() if isinstance(value, date | time) else as_text(value)


def plain(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def filled(cells: Sequence[object]) -> int:
    return sum(bool(text_of(cell).strip()) for cell in cells)


def find_header(top: Sequence[Sequence[object]], wanted: Sequence[str]) -> tuple[int, bool]:
    """Its index among the top rows, and whether it has all the wanted columns."""
    names, widths = {plain(name) for name in wanted}, [_used_width(cells) for cells in top]
    having = [
        index
        for index, cells in enumerate(top)
        if names and names <= {plain(text_of(cell)) for cell in cells} and _only_titles(top, index)
    ]
    # A title may say just what a column is called, but is narrower than the rows below it.
    wide_enough = (
        index
        for index in having or range(len(top))
        if filled(top[index]) and widths[index] >= usual_width(widths[index + 1 :])
    )
    return next(wide_enough, having[0] if having else 0), bool(having)


def _only_titles(top: Sequence[Sequence[object]], index: int) -> bool:
    """Whether what is above this row can be left out. If not, this is a row of data."""
    wide = [count for count in map(filled, top[:index]) if count >= max(filled(top[index]), 2)]
    is_set_apart = index > 0 and not filled(top[index - 1])
    if filled(top[index]) == 1 and not is_set_apart:
        return sum(map(filled, top[:index])) <= 1
    return not wide or (is_set_apart and (len(wide) == 1 or max(wide) == 2))


def numbered(table: Table) -> Table:
    """For one that has no header."""
    table.columns = [str(number) for number, _ in enumerate(table.columns, 1)]
    return table


def usual_width(widths: Sequence[int]) -> int:
    return max({*widths} - {0}, key=lambda width: (widths.count(width), width), default=0)


def column_index(columns: Sequence[str], name: str) -> int:
    exact = [index for index, column in enumerate(columns) if column == name]
    found = exact or [index for index, column in enumerate(columns) if plain(column) == plain(name)]
    if len(found) > 1:
        raise BatchError(f"{len(found)} columns are named {name!r}; rename all but one")
    if not found:
        known = ", ".join(repr(column) for column in columns[:100] if column)
        hint = "; with --no-header they are 1, 2 and so on" * name.strip().isdigit()
        raise BatchError(f"there is no column {name!r}; the columns are {known}{hint}")
    return found[0]


def free_name(name: str, columns: Sequence[str]) -> str:
    taken = set(map(plain, columns))
    candidates = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(each for each in candidates if plain(each) not in taken)


def measured(header: Sequence[object], rows: Callable[[], Iterator[Row]]) -> Table:
    """Reads the rows once, so that a flaw in the file stops the run before any work."""
    columns = [text_of(cell) for cell in header]
    length, width = 0, _used_width(columns)
    for row in rows():
        length, width = length + 1, max(width, _used_width(row.cells))

    def padded() -> Iterator[Row]:
        for row in rows():
            row.cells = (row.cells + [None] * width)[:width]
            yield row

    return Table((columns + [""] * width)[:width], padded, length)


def _used_width(cells: Sequence[object]) -> int:
    width = len(cells)
    while width and cells[width - 1] in (None, ""):
        width -= 1
    return width
