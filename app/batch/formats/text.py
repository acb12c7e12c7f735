"""Works out how a text file is encoded."""

import codecs
import re
from pathlib import Path

from app.batch.table import BatchError

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_ASK = "name it with --encoding, or save the file as UTF-8"


def encoding_of(path: Path, given: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(2**20)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise BatchError("this is a workbook, whatever its name says; save it as .xlsx")
    if encoding := given or _declared(start):
        if line := _first_bad_line(path, encoding):
            raise BatchError(f"line {line} is not valid {encoding.removesuffix('-sig')}")
        return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding

    if not (line := _first_bad_line(path, "utf-8")):
        return "utf-8-sig"
    if _has_utf8_lines(path):
        raise BatchError(f"line {line} is not UTF-8, but other lines are; correct that line")
    # Western text has an accent here and there. Whole words of them are another alphabet.
    if re.search(rb"[\xc0-\xff]{5}", start) or _first_bad_line(path, "cp1252"):
        raise BatchError(f"its encoding is neither UTF-8 nor Windows-1252; {_ASK}")
    return "cp1252"


def _has_utf8_lines(path: Path) -> bool:
    with path.open("rb") as file:
        accented = (line for line in file if not line.isascii())
        return any(line.decode(errors="ignore").encode() == line for line in accented)


def _declared(start: bytes) -> str | None:
    for bom, encoding in _BOMS:
        if start.startswith(bom):
            return encoding
    even, odd = start[:200:2].count(0), start[1:200:2].count(0)
    if max(even, odd) > len(start[:200]) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _first_bad_line(path: Path, encoding: str) -> int | None:
    try:
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    except LookupError:
        raise BatchError(f"--encoding: {encoding!r} is not known; try utf-8 or cp1252") from None
    with path.open("rb") as file:
        try:
            while block := file.read(2**16):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            return line + block[: getattr(error, "start", 0)].count(b"\n")
    return None
