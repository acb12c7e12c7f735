"""CSV and TSV."""

import codecs
import csv
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from app.features.batch.formats.answered import Answered
from app.features.batch.formats.text import checked_encoding
from app.features.batch.table import (
    HEADER_WITHIN,
    BatchError,
    Dialect,
    ReadOptions,
    Row,
    Table,
    filled,
    find_header,
    measured,
    text_of,
    usual_width,
)

MAX_CELL = 2**24
_NO_DELIMITER = "\x1f"
_NAMED = {"tab": "\t", "\\t": "\t", "none": _NO_DELIMITER}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


class _Style(NamedTuple):
    encoding: str
    delimiter: str
    has_quoting: bool = True
    pads: bool = False
    """A space follows each delimiter."""

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self.pads,
            strict=True,
        )


def read(path: Path, options: ReadOptions) -> Table:
    csv.field_size_limit(MAX_CELL)
    style, header_at, header = _find_layout(path, options)
    width = len(header)

    def rows() -> Iterator[Row]:
        for row in islice(_records(path, style), header_at + 1, None):
            if filled(row.cells[width:]):
                others = "the header" if options.has_header else "most rows"
                row.problem = f"it has more cells than {others}; is a {style.delimiter!r} unquoted?"
            if filled(row.cells) or (width == 1 and row.cells == [""]):  # written as "", not blank
                yield row

    table = measured(header, rows)
    table.dialect = Dialect(
        style.delimiter.replace(_NO_DELIMITER, ","), _encoding_to_write(path, style)
    )
    return table


def write(
    path: Path,
    columns: list[str],
    rows: Iterable[Answered],
    delimiter: str,
    encoding: str = "utf-8",
) -> None:
    with path.open("w", encoding=encoding, errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(columns)
        for row, response, error in rows:
            results = (defuse(text_of(value)) for value in (response, error))
            writer.writerow([*map(text_of, row.cells), *results])


def _encoding_to_write(path: Path, style: _Style) -> str:
    """An answer may not fit a legacy encoding. Excel knows UTF-8 only by its mark."""
    if style.encoding.lower().startswith("utf-16"):
        return "utf-16"
    with path.open("rb") as file:
        is_marked = file.read(3) == codecs.BOM_UTF8
    return "utf-8" if style.encoding == "utf-8-sig" and not is_marked else "utf-8-sig"


def defuse(text: str) -> str:
    """A spreadsheet would run it as a formula, and a model says whatever a row leads it to."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _find_layout(path: Path, options: ReadOptions) -> tuple[_Style, int, list[str]]:
    encoding = checked_encoding(path, options)
    given = _NAMED.get(options.delimiter or "", options.delimiter)
    if given and (len(given) > 1 or given in '"\r\n'):
        raise BatchError("--delimiter takes one character, or `tab` or `none`")
    delimiters = given or ("\t,;|" if path.suffix.lower() != ".csv" else ",;\t|")
    styles = (_Style(encoding, delimiter) for delimiter in delimiters)
    tops = {style: top for style in styles if (top := _top(path, style))}
    if not tops:
        raise BatchError("it has no row that can be read; is it empty, or a quote left open?")
    if not options.has_header:
        style, width = _layout_of_rows(tops, options)
        top = tops.get(style, [[]])
        if style.delimiter == "\t" and not _uses_quotes(path, style, width):
            style = style._replace(has_quoting=False)
        names_its_separator = style.delimiter.join(top[0])[:5] == f"sep={style.delimiter}"
        return style, 0 if names_its_separator else -1, [""] * width

    layouts = []
    for style, top in tops.items():
        index, has_wanted = find_header(top, options.wanted)
        layouts.append(((has_wanted, filled(top[index])), style, index, top[index]))
    _, style, index, header = max(layouts, key=lambda layout: layout[0])

    if len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name):
        style, header = style._replace(pads=True), [name.strip().strip('"') for name in header]
    if style.delimiter == "\t" and not _uses_quotes(path, style, len(header)):
        style = style._replace(has_quoting=False)  # many programs write TSV with none
    if len(header) == 1 and not given:  # so a comma in a row is part of its text
        style = style._replace(delimiter=_NO_DELIMITER)
    return style, index, header


def _top(path: Path, style: _Style) -> list[list[str]]:
    top = []
    with suppress(BatchError), closing(_records(path, style)) as records:
        for row in islice(records, HEADER_WITHIN):
            top.append(row.cells)
    return top


def _layout_of_rows(
    tops: dict[_Style, list[list[str]]], options: ReadOptions
) -> tuple[_Style, int]:
    """With no header to go by, a comma may as well be part of a sentence."""
    widths = {style: [len(cells) for cells in top if filled(cells)] for style, top in tops.items()}
    style = max(widths, key=lambda e: (min(widths[e], default=0) > 1, usual_width(widths[e])))
    width, rests = usual_width(widths[style]), [c for cells in tops[style] for c in cells[1:] if c]
    is_padded = bool(rests) and all(cell.startswith(" ") for cell in rests)
    if options.delimiter or {*options.wanted} - {"1"}:
        return style._replace(pads=is_padded), width
    if max(widths[style], default=1) == 1 or (is_padded and min(widths[style]) == 1):
        return style._replace(delimiter=_NO_DELIMITER), 1
    if is_padded or len({*widths[style]}) > 1:
        raise BatchError(
            f"{style.delimiter!r} may separate its columns, or be part of the text; give"
            f" --delimiter {style.delimiter!r} or --delimiter none"
        )
    options.notify(f"each line is read as {width} columns; if it is one, give --delimiter none")
    return style, width


def _uses_quotes(path: Path, style: _Style, width: int) -> bool:
    """Not if they do not balance, or if a pair of them would swallow whole rows."""
    try:
        for row in _records(path, style):
            lines = "\t".join(row.cells).split("\n")
            are_rows = len(lines) > 1 and all(line.count("\t") == width - 1 > 0 for line in lines)
            if row.problem or are_rows:
                return False
    except BatchError:
        return False
    return True


def _records(path: Path, style: _Style) -> Generator[Row, None, None]:
    record: list[str] = []

    def remembering(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    with path.open(encoding=style.encoding, newline="") as file:
        cells, line_number = style.reader(remembering(file)), 1
        while True:
            try:
                row = Row(next(cells))
            except StopIteration:
                return
            except csv.Error as error:
                row = _salvage(record, line_number, style, str(error))
            line_number += len(record)
            record.clear()
            yield row


def _salvage(record: list[str], line_number: int, style: _Style, error: str) -> Row:
    if "field limit" in error:
        raise BatchError(f"line {line_number} has a cell of over 16 MiB; is a quote left open?")
    delimiter = re.escape(style.delimiter)
    cell_end = rf"(?={delimiter}|[\r\n]*\Z)"
    padded = re.compile(rf'((?:^|(?<={delimiter})) *"(?:[^"]|"")*+") *{cell_end}')
    with suppress(csv.Error):
        return Row(next(style.reader([padded.sub(r"\1", "".join(record))])))
    is_open = record[0].count('"') % 2 and not re.search(rf'[^{delimiter}]" *{cell_end}', record[0])
    if len(record) > 1 or is_open:  # where the row ends would be a guess
        raise BatchError(f"line {line_number} opens a quote that is not closed; close or double it")
    cells = record[0].rstrip("\r\n").split(style.delimiter)
    return Row(cells, problem=f"line {line_number} has a stray quote; double it")
