"""Reads and writes tables in the format that a file's extension names."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from app.features.batch.formats import delimited, excel, json_lines
from app.features.batch.formats.answered import Answered
from app.features.batch.table import BatchError, ReadOptions, Table, numbered

Writer = Callable[[Path, list[str], Iterable[Answered]], None]

_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), delimited.read),
    **dict.fromkeys((".xlsx", ".xlsm"), excel.read),
    **dict.fromkeys((".jsonl", ".ndjson"), json_lines.read),
}
_WRITERS: dict[str, Writer] = {
    ".csv": partial(delimited.write, delimiter=","),
    ".tsv": partial(delimited.write, delimiter="\t"),
    ".xlsx": excel.write,
    **dict.fromkeys((".jsonl", ".ndjson"), json_lines.write),
}


def read_table(path: Path, options: ReadOptions) -> Table:
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise BatchError(f"{path}: save it as one of {', '.join(_READERS)}")
    try:
        table = read(path, options)
    except BatchError as error:
        raise BatchError(f"{path}: {error}") from None
    if not table.length:
        raise BatchError(f"{path} has no rows")
    return table if options.has_header else numbered(table)


def writer_for(path: Path) -> Writer:
    if path.suffix.lower() not in _WRITERS:
        raise BatchError(f"{path}: the output's name must end in one of {', '.join(_WRITERS)}")
    return _WRITERS[path.suffix.lower()]


def writer_like(table: Table, path: Path) -> Writer:
    """Writes with the input's separator and byte order mark."""
    if table.dialect is None or path.suffix.lower() not in (".csv", ".tsv"):
        raise BatchError("--keep-dialect needs both the input and the output to be CSV or TSV")
    return partial(
        delimited.write, delimiter=table.dialect.delimiter, encoding=table.dialect.encoding
    )
