"""Durations and sizes as people write them."""

import re
from contextlib import suppress

from pydantic import ByteSize, TypeAdapter

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)")
_SIZE = TypeAdapter(ByteSize)


def parse_duration(value: object) -> float:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[2] not in _SECONDS or not float(match[1]):
        raise ValueError(
            f"{value!r} is not a duration above zero, such as 500ms, 30s, 10m, 2h or 30d"
        )
    return float(match[1]) * _SECONDS[match[2]]


def parse_size(value: object) -> int:
    # ByteSize alone would read `1,000MB` as one byte, and `64.MB` as 64.
    if match := _QUANTITY.fullmatch(str(value).strip().lower()):
        with suppress(ValueError):
            if size := _SIZE.validate_python(match[1].rstrip(".") + match[2]):
                return int(size)
    raise ValueError(f"{value!r} is not a size above zero, such as 64MiB, 64MB or 1GiB")
