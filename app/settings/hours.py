"""When a backend may be used, by the local clock."""

import re
import time
from dataclasses import dataclass
from functools import lru_cache

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY, _WEEK = 1440, 7 * 1440
_CLOCK = r"([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"
_ENTRY = re.compile(rf"([a-z,\- ]*?) *(?:{_CLOCK}-{_CLOCK})?")
_EXAMPLES = 'such as "Mon-Fri 18:00-08:00", "Sat,Sun" or "22:00-06:00"'


@dataclass(frozen=True)
class Hours:
    minutes: bytes
    """For each minute of the week, from Monday, whether it is one of them."""

    def include(self, date: float) -> bool:
        local = time.localtime(date)
        return bool(self.minutes[local.tm_wday * _DAY + local.tm_hour * 60 + local.tm_min])

    def next_boundary(self, date: float) -> float | None:
        return _next_boundary(self, int(date // 60), time.tzname)


@lru_cache(maxsize=256)
def _next_boundary(hours: Hours, minute: int, zone: object) -> float | None:
    """Minute by minute, so that a change to summer time needs no rule of its own."""
    now = hours.include(minute * 60)
    later = range(minute * 60, (minute + _WEEK + _DAY) * 60, 60)
    return next((each for each in later if hours.include(each) != now), None)


def parse_hours(value: object) -> Hours:
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list | tuple) or not entries:
        raise ValueError(f"expected a list of times when it may be used, {_EXAMPLES}")
    minutes = bytearray(_WEEK)
    for entry in entries:
        days, start, end = _parse_entry(str(entry))
        for minute in (day * _DAY + each for day in days for each in range(start, end)):
            minutes[minute % _WEEK] = True
    return Hours(bytes(minutes))


def _parse_entry(entry: str) -> tuple[list[int], int, int]:
    """A span that passes midnight belongs to the day on which it starts."""
    text = re.sub(r" ?[-\u2010-\u2015] ?", "-", " ".join(entry.lower().split()))
    if not text or not (found := _ENTRY.fullmatch(text)):
        raise ValueError(f"{entry!r} is not days, times or both, {_EXAMPLES}")
    spans = found[1].replace(",", " ").split() or ["mon-sun"]
    days = [day for each in spans for day in _parse_days(each)]
    if found[2] is None:
        return days, 0, _DAY
    start, end = int(found[2]) * 60 + int(found[3]), int(found[4]) * 60 + int(found[5])
    if start == end:
        raise ValueError(f"{entry!r} starts when it ends; for a whole day, name only the day")
    return days, start, end + _DAY * (end < start)


def _parse_days(span: str) -> range:
    ends = [_parse_day(each) for each in span.split("-", 1)]
    return range(ends[0], ends[0] + (ends[-1] - ends[0]) % 7 + 1)


def _parse_day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(f"{name!r} is not a day; write Mon, Tue, Wed, Thu, Fri, Sat or Sun")
