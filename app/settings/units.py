"""Durations, sizes and moments as people write them."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta

from pydantic import ByteSize, TypeAdapter

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)")
_TIME_OF_DAY = re.compile(r"(YESTERDAY )?([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\dZ?|(T\d\d:\d\d| \d\d:\d\d:\d\d).*)?", re.ASCII)
"""Python alone would read 15.30 as just after three, and 09:00-10:00 as a time with an offset."""
_LOST_PLUS = re.compile(r"(?<=:[0-9]{2}) (?=[0-9]{2}:?[0-9]{2}$)|(?<=\.[0-9]{3}) ")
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


def parse_moment(text: str, now: float) -> float:
    """An age, a date with or without a time, or a time of day, which means the latest such."""
    text = " ".join(text.split()).upper()
    with suppress(ValueError, OverflowError, OSError):
        if clock := _TIME_OF_DAY.fullmatch(text):
            today = datetime.fromtimestamp(now)
            moment = datetime.combine(today, time(int(clock[2]), int(clock[3]), int(clock[4] or 0)))
            return (moment - timedelta(days=bool(clock[1]) or moment > today)).timestamp()
        if _DATE.fullmatch(text):
            # In a query, the + of an offset arrives as a space.
            return datetime.fromisoformat(_LOST_PLUS.sub("+", text)).timestamp()
        if text[-1:].isalpha():
            return now - parse_duration(text)
    examples = "15:00, yesterday 15:00 or 2026-12-28 15:00"
    raise ValueError(f"expected an age, such as 90m or 2d, or a time, such as {examples}")
