"""Reads a reply's counts and errors."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import msgspec

NATIVE_COUNTS = (
    *("prompt_eval_count", "eval_count"),
    *("total_duration", "load_duration", "prompt_eval_duration", "eval_duration"),
    "prompt_eval_cached_count",
)
"""In the order of the fields of `Usage`."""

_MOST_TOKENS, _MOST_SECONDS = 10**8, 7 * 86400
"""A larger figure is a server's mistake. It would spend a quota, and spoil the sums and speeds."""

_decode = msgspec.json.Decoder(dict[str, Any]).decode


class ReportedError(Exception):
    """The backend reported an error under status 200."""


class InvalidReply(Exception):
    """The backend sent something that Ollama would not."""


@dataclass(slots=True)
class Usage:
    """What a reply says that it cost. Replies on /v1 have no durations before Ollama 0.40."""

    prompt_tokens: int = 0
    answer_tokens: int = 0
    total_seconds: float = 0
    load_seconds: float = 0
    prompt_seconds: float = 0
    answer_seconds: float = 0
    cached_tokens: int | None = None
    """The part of `prompt_tokens` that was not read again. None if the server does not say."""


class _Counts(msgspec.Struct):
    """Decoding into this skips the rest of a body, which may be megabytes of vectors."""

    prompt_eval_count: int = 0
    eval_count: int = 0
    total_duration: int = 0
    load_duration: int = 0
    prompt_eval_duration: int = 0
    eval_duration: int = 0
    prompt_eval_cached_count: int | None = None
    usage: dict[str, Any] | None = None
    timings: dict[str, Any] | None = None
    error: Any = None

    def native(self) -> Usage:
        return Usage(
            _count(self.prompt_eval_count),
            _count(self.eval_count),
            _seconds(self.total_duration, 1e9),
            _seconds(self.load_duration, 1e9),
            _seconds(self.prompt_eval_duration, 1e9),
            _seconds(self.eval_duration, 1e9),
            self.prompt_eval_cached_count and _count(self.prompt_eval_cached_count),
        )


_decode_counts = msgspec.json.Decoder(_Counts).decode


def usage_of(body: bytes) -> Usage:
    """Of a reply that is not streamed, in any dialect."""
    try:
        counts = _decode_counts(body)
    except msgspec.ValidationError:
        return Usage()
    except (ValueError, RecursionError):
        raise InvalidReply from None
    if counts.error:
        raise ReportedError(message_of(counts.error))
    return v1_usage(counts.usage, counts.timings) if counts.usage else counts.native()


def native_usage(line: Mapping[str, Any]) -> Usage:
    try:
        return msgspec.convert(line, _Counts).native()
    except msgspec.ValidationError:
        return Usage()


def native_counts(usage: Usage) -> dict[str, int]:
    """Without the zeros, as Ollama writes them."""
    prompt_tokens, answer_tokens, *durations, cached = astuple(usage)
    counts = (prompt_tokens, answer_tokens, *(round(each * 1e9) for each in durations), cached)
    return {name: count for name, count in zip(NATIVE_COUNTS, counts, strict=True) if count}


def error_text(body: bytes) -> str:
    """The message of an error reply in any dialect, or else its first words."""
    try:
        value = _decode(body)
        return message_of(value if value.get("object") == "error" else value["error"])  # SGLang's
    except (ValueError, RecursionError, KeyError):
        return body[:200].decode(errors="replace").strip()


def unwrapped(status: int, message: str) -> tuple[int, str]:
    """From 0.30, Ollama's message may be the whole of llama.cpp's reply."""
    inner = (error_object(message.encode(errors="replace")) or {}).get("error")
    if not isinstance(inner, dict):
        return status, message
    return code if (code := inner.get("code")) in (400, 500) else status, message_of(inner)


def error_object(body: bytes) -> dict[str, Any] | None:
    """The whole of an error reply, if it has the field that every dialect's clients look for."""
    try:
        return value if (value := _decode(body)).get("error") else None
    except (ValueError, RecursionError):
        return None


def read_line(data: bytes) -> dict[str, Any]:
    try:
        value = _decode(data)
    except (ValueError, RecursionError):
        raise InvalidReply from None
    if value.get("error"):
        raise ReportedError(message_of(value["error"]))
    return value


def message_of(error: object) -> str:
    return str(error.get("message", "") if isinstance(error, dict) else error)[:8000]


def v1_usage(usage: dict[str, Any], timings: dict[str, Any] | None = None) -> Usage:
    counts = Usage(
        _count(usage.get("prompt_tokens") or usage.get("input_tokens")),
        _count(usage.get("completion_tokens") or usage.get("output_tokens")),
    )
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    if "cache_read_input_tokens" in usage:  # Anthropic's input_tokens leaves these out
        counts.cached_tokens = _count(usage["cache_read_input_tokens"])
        counts.prompt_tokens += counts.cached_tokens
    elif isinstance(details, dict):  # older servers say 0 whatever they had cached
        counts.cached_tokens = _count(details.get("cached_tokens")) or None
    if timings:
        counts.prompt_seconds = _seconds(timings.get("prompt_ms"), 1000)
        counts.answer_seconds = _seconds(timings.get("predicted_ms"), 1000)
        counts.total_seconds = counts.prompt_seconds + counts.answer_seconds
        if "cache_n" in timings:
            counts.cached_tokens = _count(timings["cache_n"])
        if not usage:  # llama.cpp gives its timings unasked
            counts.prompt_tokens = _count(timings.get("prompt_n")) + (counts.cached_tokens or 0)
            counts.answer_tokens = _count(timings.get("predicted_n"))
    return counts


def _seconds(value: object, per_second: float) -> float:
    if isinstance(value, int | float) and 0 < value < _MOST_SECONDS * per_second:
        return value / per_second
    return 0


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value < _MOST_TOKENS else 0
