"""Tells which encoding a user's file is in."""

from math import inf

from charset_normalizer import CharsetMatch, from_bytes

_PROMISED = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def encoding_of(sample: bytes) -> str | None:
    """None if it is text in none of the encodings that the docs promise."""
    # The library's own threshold and ranking reject valid UTF-8 that is short or full of symbols.
    matches = from_bytes(sample, cp_isolation=_PROMISED, threshold=inf, preemptive_behaviour=False)
    if (match := min(matches, key=_rank, default=None)) is None:
        return None
    return "utf-8-sig" if match.encoding == "utf_8" else match.encoding.replace("_", "-")


def _rank(match: CharsetMatch) -> tuple[bool, int]:
    """UTF-8, then Windows-1252, unless they show the zero bytes of UTF-16."""
    return "\0" in str(match)[:8], min(_PROMISED.index(match.encoding), 2)
