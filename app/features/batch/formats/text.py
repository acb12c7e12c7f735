"""Settles a text file's encoding, and checks the whole file against it."""

import codecs
from functools import partial
from pathlib import Path

from app.features.batch.table import BatchError, ReadOptions
from app.settings.encodings import encoding_of

_BLOCK = 2**16


def checked_encoding(path: Path, options: ReadOptions) -> str:
    given = options.encoding
    with path.open("rb") as file:
        start = file.read(_BLOCK)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise BatchError("this is a workbook, whatever its name says; save it as .xlsx")
        file.seek(0)
        # ASCII reads alike in UTF-8 and Windows-1252, so the first other byte decides.
        blocks = iter(partial(file.read, _BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii()), start)
    if not (encoding := given or encoding_of(_whole_characters(sample))):
        raise BatchError("its encoding is not known; name it with --encoding, or save it as UTF-8")
    if not given and not encoding.startswith("utf"):
        advice = "if letters come out wrong, name another with --encoding"
        options.notify(f"{path} is not Unicode, and is read as {encoding}; {advice}")
    if line := _first_bad_line(path, encoding):
        name = encoding.removesuffix("-sig").upper()
        raise BatchError(f"line {line} is not {name}; correct it, or give another --encoding")
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _whole_characters(block: bytes) -> bytes:
    """A block that is not the file's last may end in mid-character."""
    if len(block) < _BLOCK:
        return block
    ends = (end for end in range(_BLOCK - 4, 0, -4) if block[end - 1] < 128)
    return block[: next(ends, _BLOCK)]


def _first_bad_line(path: Path, encoding: str) -> int | None:
    try:
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    except LookupError:
        raise BatchError(f"--encoding: {encoding!r} is not known; try utf-8 or cp1252") from None
    with path.open("rb") as file:
        try:
            while block := file.read(_BLOCK):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            return line + block[: getattr(error, "start", 0)].count(b"\n")
    return None
