"""Reads a reply's counts and errors."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import msgspec

NATIVE_COUNTS = (
    *("prompt_eval_count", "eval_count"),
    *("total_duration", "load_duration", "prompt_eval_duration", "eval_duration"),
)
"""In the order of the fields of `Usage`."""

_decode = msgspec.json.Decoder(dict[str, Any]).decode


class ReportedError(Exception):
    """The backend reported an error under status 200."""


class InvalidReply(Exception):
    """The backend sent something that Ollama would not."""


@dataclass(slots=True)
class Usage:
    """What a reply says that it cost. Only native replies have the durations."""

    prompt_tokens: int = 0
    answer_tokens: int = 0
    total_seconds: float = 0
    load_seconds: float = 0
    prompt_seconds: float = 0
    answer_seconds: float = 0


class _Counts(msgspec.Struct):
    """Decoding into this skips the rest of a body, which may be megabytes of vectors."""

    prompt_eval_count: int = 0
    eval_count: int = 0
    total_duration: int = 0
    load_duration: int = 0
    prompt_eval_duration: int = 0
    eval_duration: int = 0
    usage: dict[str, Any] | None = None


_decode_counts = msgspec.json.Decoder(_Counts).decode


def usage_of(body: bytes) -> Usage:
    """Of a reply that is not streamed, in any dialect."""
    try:
        counts = _decode_counts(body)
    except msgspec.ValidationError:
        return Usage()
    except (ValueError, RecursionError):
        raise InvalidReply from None
    return v1_usage(counts.usage) if counts.usage else native_usage(msgspec.structs.asdict(counts))


def native_usage(line: Mapping[str, Any]) -> Usage:
    prompt_tokens, answer_tokens, *durations = (_count(line.get(name)) for name in NATIVE_COUNTS)
    return Usage(prompt_tokens, answer_tokens, *(each / 1e9 for each in durations))


def native_counts(usage: Usage) -> dict[str, int]:
    """Without the zeros, as Ollama writes them."""
    prompt_tokens, answer_tokens, *durations = astuple(usage)
    counts = (prompt_tokens, answer_tokens, *(round(each * 1e9) for each in durations))
    return {name: count for name, count in zip(NATIVE_COUNTS, counts, strict=True) if count}


def error_text(body: bytes) -> str:
    """The message of an error reply in any dialect, or else its first words."""
    try:
        return message_of(_decode(body)["error"])
    except (ValueError, RecursionError, KeyError):
        return body[:200].decode(errors="replace").strip()


def read_line(data: bytes) -> dict[str, Any]:
    try:
        value = _decode(data)
    except (ValueError, RecursionError):
        raise InvalidReply from None
    if value.get("error"):
        raise ReportedError(message_of(value["error"]))
    return value


def message_of(error: object) -> str:
    return str(error.get("message", "") if isinstance(error, dict) else error)[:2000]


def v1_usage(usage: dict[str, Any]) -> Usage:
    return Usage(
        _count(usage.get("prompt_tokens") or usage.get("input_tokens")),
        _count(usage.get("completion_tokens") or usage.get("output_tokens")),
    )


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value < 2**63 else 0
