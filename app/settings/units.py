"""Durations and sizes as people write them."""

import re
from collections.abc import Mapping

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)")


def parse_duration(value: object) -> float:
    return _parse(value, _SECONDS, "a duration above zero, such as 500ms, 30s, 10m, 2h or 30d")


def parse_size(value: object) -> int:
    return max(round(_parse(value, _BYTES, "a size above zero, such as 64MiB, 64MB or 1GiB")), 1)


def _parse(value: object, units: Mapping[str, float], expected: str) -> float:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[2] not in units or not float(match[1]):
        raise ValueError(f"{value!r} is not {expected}")
    return float(match[1]) * units[match[2]]
