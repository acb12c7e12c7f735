"""Anthropic's messages: named events, in numbered content blocks."""

import json
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, Self

from app.protocol.codecs import anthropic_requests
from app.protocol.codecs.base import (
    Event,
    Fields,
    TextCodec,
    call_id,
    event_data,
    named_event,
    text_in,
)
from app.protocol.errors import ApiError
from app.protocol.replies import ReportedError, Usage, message_of, read_line, v1_usage
from app.protocol.wire import encode

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicCodec(TextCodec):
    dialect = "anthropic"
    option_names = MappingProxyType(
        {"max_tokens": "num_predict", "stop_sequences": "stop"}
        | {name: name for name in ("temperature", "top_p", "top_k")}
    )

    def __init__(self) -> None:
        self._message: dict[str, Any] = {}
        self._has_started = self._has_called = False
        self._counts_at_start: dict[str, Any] = {}
        self._blocks = 0
        """How many have been started."""
        self._open = ""
        """The type of the last block, until it has been stopped."""
        self._earlier_blocks = 0
        """How many came before the run that is being spliced in."""

    @classmethod
    def error(cls, error: ApiError, request_id: str) -> dict[str, Any]:
        described = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": str(error)}
        return {"type": "error", "error": described, "request_id": request_id}

    @classmethod
    def error_frame(cls, error: ApiError, request_id: str) -> bytes:
        return b"event: error\n" + super().error_frame(error, request_id)

    @classmethod
    def _native_request(cls, fields: Fields) -> dict[str, Any]:
        return anthropic_requests.to_native(fields)

    def answering(self, fields: Fields, model: str = "", request_id: str = "") -> Self:
        self._message = {"id": f"msg_{request_id}", "type": "message", "role": "assistant"}
        self._message["model"] = model or fields.get("model")
        return self

    def encode(self, event: Event) -> bytes:
        return b"".join(map(self._emit, self._events_for(event)))

    def encode_reply(self, event: Event) -> bytes:
        content = [{"type": kind, kind: said} for kind, said in _said(event)]
        content += map(_tool_use, event.tool_calls)
        self._has_called = bool(event.tool_calls)
        ending = {"stop_reason": self._stop_reason(event), "usage": _counts(event.usage)}
        return encode(self._message | {"content": content} | ending)

    def start_again(self, has_thought: bool) -> bytes:
        self._earlier_blocks = self._blocks
        return b"".join(map(self._emit, self._stop_block()))

    def splice(self, frame: bytes) -> bytes:
        if not (data := event_data(frame)):
            return frame
        value = read_line(data)
        if value.get("type") == "message_start" and self._has_started:
            return b""
        if isinstance(value.get("index"), int):
            return named_event(value | {"index": value["index"] + self._earlier_blocks})
        return frame

    def _events_for(self, event: Event) -> Iterator[dict[str, Any]]:
        """Each must be emitted before the next is made, since that moves the block index on."""
        if not self._has_started:
            message = self._message | {"content": [], "usage": _counts(None)}
            yield {"type": "message_start", "message": message}
        for kind, said in _said(event):
            if self._open != kind:
                yield from self._start_block({"type": kind, kind: ""})
            yield self._delta({"type": f"{kind}_delta", kind: said})
        for block in map(_tool_use, event.tool_calls):
            yield from self._start_block(block | {"input": {}})
            yield self._delta(
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            )
            yield from self._stop_block()
        if event.is_last:
            yield from self._stop_block()
            delta = {"stop_reason": self._stop_reason(event)}
            yield {"type": "message_delta", "delta": delta, "usage": _counts(event.usage)}
            yield {"type": "message_stop"}

    def _start_block(self, block: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield from self._stop_block()
        yield {"type": "content_block_start", "index": self._blocks, "content_block": block}

    def _delta(self, delta: dict[str, str]) -> dict[str, Any]:
        return {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}

    def _stop_block(self) -> Iterator[dict[str, Any]]:
        if self._open:
            yield {"type": "content_block_stop", "index": self._blocks - 1}

    def _stop_reason(self, event: Event) -> str:
        if self._has_called:
            return "tool_use"
        return "max_tokens" if event.finish_reason == "length" else "end_turn"

    def _emit(self, value: dict[str, Any]) -> bytes:
        self._follow(value)
        return named_event(value)

    def _follow(self, value: dict[str, Any]) -> None:
        match value.get("type"):
            case "message_start":
                self._has_started = True
            case "content_block_start":
                self._open = value["content_block"]["type"]
                self._blocks += 1
                self._has_called |= self._open == "tool_use"
            case "content_block_stop":
                self._open = ""

    def _decode(self, frame: bytes) -> Event:
        if not (data := event_data(frame)):
            return Event()
        value = read_line(data)
        if value.get("type") == "error":
            raise ReportedError(message_of(value))
        self._follow(value)
        delta, counts = value.get("delta") or {}, value.get("usage")
        if value.get("type") == "message_start":  # llama.cpp counts the prompt only here
            self._counts_at_start = value["message"].get("usage") or {}
        elif counts and "input_tokens" not in counts:
            counts = self._counts_at_start | counts
        return Event(
            text_in(delta.get("text")),
            text_in(delta.get("thinking")),
            is_opaque="content_block" in value and self._open not in ("text", "thinking"),
            finish_reason=text_in(delta.get("stop_reason")),
            usage=v1_usage(counts) if counts else None,
            is_last=value.get("type") == "message_stop",
        )


def _said(event: Event) -> list[tuple[str, str]]:
    return [pair for pair in (("thinking", event.thinking), ("text", event.text)) if pair[1]]


def _tool_use(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    named = {"type": "tool_use", "id": call_id(call), "name": function["name"]}
    return named | {"input": function.get("arguments") or {}}


def _counts(usage: Usage | None) -> dict[str, int]:
    usage = usage or Usage()
    cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
    counts = {"input_tokens": usage.prompt_tokens - cached, "output_tokens": usage.answer_tokens}
    return counts | ({"cache_read_input_tokens": cached} if cached else {})
