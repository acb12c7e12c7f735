"""Excel workbooks. openpyxl is slow to import, so that waits until there is one."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from app.features.batch.formats.answered import Answered
from app.features.batch.table import (
    HEADER_WITHIN,
    BatchError,
    Formatted,
    ReadOptions,
    Row,
    Table,
    Uncomputed,
    filled,
    find_header,
    measured,
    plain,
    text_of,
)

MAX_CELL = 32_767
MAX_ROWS = 1_048_575
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPED = re.compile(r"_x(00[01][0-9A-F])_")


def read(path: Path, options: ReadOptions) -> Table:
    with _workbook(path) as book, _workbook(path, formulas=True) as formulas:
        tops = {
            sheet.title: list(islice(_cells(sheet, formulas), HEADER_WITHIN))
            for sheet in book.worksheets
            if (
                plain(sheet.title) == plain(options.sheet)
                if options.sheet
                else sheet.sheet_state == "visible"
            )
        }
        names = ", ".join(map(repr, book.sheetnames))
    tops = {title: top for title, top in tops.items() if any(map(filled, top))}
    if not tops:
        which = f"sheet {options.sheet!r}" if options.sheet else "sheet"
        raise BatchError(f"it has no {which} with rows; the sheets are {names}")
    with_columns = [title for title, top in tops.items() if find_header(top, options.wanted)[1]]
    titles = with_columns if with_columns and options.has_header else [*tops]
    if len(titles) > 1:
        raise BatchError(f"choose one of its sheets with --sheet: {', '.join(map(repr, titles))}")
    top = tops[titles[0]]
    header_at = find_header(top, options.wanted)[0] if options.has_header else -1

    def rows() -> Iterator[Row]:
        with _workbook(path) as book, _workbook(path, formulas=True) as formulas:
            below_header = islice(_cells(book[titles[0]], formulas), header_at + 1, None)
            yield from map(Row, filter(filled, below_header))

    return measured(top[header_at] if options.has_header else [], rows)


def write(path: Path, columns: list[str], rows: Iterable[Answered]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Sheet1")

    def cell(value: object) -> object:
        if isinstance(value, Formatted):
            (made := WriteOnlyCell(sheet, value.value)).number_format = value.number_format
            return made
        if (
            value is None
            or isinstance(value, float)
            or (isinstance(value, int) and abs(value) < 1e15)
        ):
            return value
        (made := WriteOnlyCell(sheet, _stored(value))).data_type = "s"  # never a formula
        return made

    sheet.append([*map(cell, columns)])
    for row, response, error in rows:
        sheet.append([*map(cell, (*row.cells, response, error))])
    book.save(path)


def check_fits(table: Table) -> None:
    if table.length > MAX_ROWS:
        raise BatchError(f"a workbook holds {MAX_ROWS:,} rows; write .csv or .jsonl")
    for number, row in enumerate(table.rows(), 1):
        if not all(map(fits, row.cells)):
            raise BatchError(
                f"row {number} has a cell too long for a workbook; write .csv or .jsonl"
            )


def fits(cell: object) -> bool:
    """openpyxl cuts the text in silence, and counts it with its escapes."""
    return len(_stored(cell)) <= MAX_CELL


def _stored(cell: object) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text_of(cell))


@contextmanager
def _workbook(path: Path, formulas: bool = False) -> Iterator[Any]:
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
    try:
        with closing(load_workbook(path, read_only=True, data_only=not formulas)) as book:
            yield book
    except (BatchError, OSError):
        raise
    except Exception as error:  # a broken archive or its XML can raise nearly anything
        raise BatchError(f"it cannot be read as a workbook ({error}); save it as .xlsx") from None


def _cells(sheet: Any, formulas: Any) -> Iterator[list[object]]:
    views = (sheet, formulas[sheet.title])
    for view in views:
        view.reset_dimensions()  # some programs record a size that is too small
    for saved, written in zip(*(view.iter_rows() for view in views), strict=True):
        yield [*map(_value, saved, written)]


def _value(cell: Any, as_written: Any) -> object:
    if isinstance(cell.value, str):
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), cell.value)
    if isinstance(cell.value, float) and cell.value.is_integer() and abs(cell.value) < 1e15:
        return Formatted(int(cell.value), cell.number_format)  # Google Sheets stores 1987.0
    if cell.value is not None:
        return Formatted(cell.value, cell.number_format)
    is_uncomputed = as_written.data_type == "f" and cell.data_type == "n"
    formula = getattr(as_written.value, "text", as_written.value)
    return Uncomputed(formula) if is_uncomputed else None
