"""Ollama's own API: one JSON object on each line."""

from datetime import UTC, datetime
from typing import Any, Self

import msgspec

from app.protocol.codecs.base import ChatCodec, Event, Fields, Message, Plain, as_sent, text_in
from app.protocol.errors import ApiError
from app.protocol.frames import NDJSON
from app.protocol.replies import NATIVE_COUNTS, native_counts, native_usage, read_line
from app.protocol.wire import encode

_REWRITTEN = frozenset(("message", "response", "thinking", "tool_calls", *NATIVE_COUNTS))


class _Message(Plain):
    role: str = ""
    content: str = ""
    thinking: str = ""


class _Token(Plain):
    model: str
    done: bool
    created_at: str = ""
    message: _Message | None = None
    response: str = ""
    thinking: str = ""


_decode_tokens = msgspec.json.Decoder(_Token).decode_lines


class NativeCodec(ChatCodec):
    """It writes an answer as `/api/chat` does, and reads that of any native route."""

    dialect = "native"
    stream_type = NDJSON
    streams_by_default = True
    token_ending = b'"done":false}\n'

    def __init__(self) -> None:
        self._renamed: dict[str, str] = {}
        self._model = ""

    @classmethod
    def frame(cls, value: object) -> bytes:
        return encode(value) + b"\n"

    @classmethod
    def error(cls, error: ApiError, request_id: str) -> dict[str, Any]:
        return {"error": str(error)}

    @classmethod
    def heartbeat(cls, model: str, degraded: str = "") -> bytes:
        """Clients refuse a blank line, so this is a token with no text."""
        notice = {"corral_degraded": degraded} if degraded else {}
        return cls().encode(Event(native_fields=envelope(model) | notice))

    @classmethod
    def from_native(cls, message: Message) -> Message:
        return message

    @classmethod
    def options(cls, fields: Fields) -> dict[str, Any]:
        options = fields.get("options", {})
        if not isinstance(options, dict):
            raise ApiError(400, "options must be an object")
        return dict(options)

    @classmethod
    def option_fields(cls, options: Fields) -> dict[str, Any]:
        return {"options": options} if options else {}

    @classmethod
    def format(cls, fields: Fields) -> object:
        return fields.get("format")

    @classmethod
    def _native_request(cls, fields: Fields) -> dict[str, Any]:
        rendered = {key: as_sent(fields)[key] for key in ("messages", "tools") if key in fields}
        return {"messages": [], **fields, **rendered}

    def answering(self, fields: Fields, model: str = "", request_id: str = "") -> Self:
        self._renamed = {"model": model} if model else {}
        self._model = fields.get("model", "")
        return self

    def encode(self, event: Event) -> bytes:
        return self.encode_reply(event) + b"\n"

    def encode_reply(self, event: Event) -> bytes:
        line = {k: v for k, v in (event.native_fields or {}).items() if k not in _REWRITTEN}
        line |= self._renamed | self._content(event) | {"done": event.is_last}
        if event.finish_reason:
            line["done_reason"] = event.finish_reason
        return encode(line | native_counts(event.usage) if event.usage else line)

    def start_again(self, has_thought: bool) -> bytes:
        pause = Event(thinking="\n\n", native_fields=envelope(self._model))
        return self.encode(pause) if has_thought else b""

    def splice(self, frame: bytes) -> bytes:
        return frame

    def decode_tokens(self, frames: bytes) -> list[tuple[str, str]]:
        return [
            (said.content, said.thinking)
            if (said := each.message)
            else (each.response, each.thinking)
            for each in _decode_tokens(frames)
        ]

    def _content(self, event: Event) -> dict[str, Any]:
        original = (event.native_fields or {}).get("message") or {}
        unknown = {key: value for key, value in original.items() if key not in _REWRITTEN}
        return {"message": unknown | native_message(event)}

    def _decode(self, frame: bytes) -> Event:
        return self._event(read_line(frame))

    def _event(self, value: dict[str, Any]) -> Event:
        message = value.get("message") or value
        event = Event(
            text_in(message.get("content") or value.get("response")),
            text_in(message.get("thinking")),
            list(message.get("tool_calls") or ()),
            is_opaque="image" in value,
            native_fields=value,
        )
        if value.get("done"):
            event.finish_reason = text_in(value.get("done_reason")) or "stop"
            event.usage, event.is_last = native_usage(value), True
        return event


class GenerateCodec(NativeCodec):
    """`/api/generate`, which has a prompt and a response in place of messages."""

    @classmethod
    def messages(cls, fields: Fields) -> list[Message]:
        for name in ("raw", "suffix", "template", "context"):
            if fields.get(name):
                raise ApiError(400, f"{name} cannot be used with a conversation or a pipeline")
        if not fields.get("prompt"):
            return []
        images = {"images": fields["images"]} if fields.get("images") else {}
        prompt = {"role": "user", "content": fields["prompt"]} | images
        if fields.get("system", "") == "":  # the CLI sends an empty one to mean none
            return [prompt]
        return [{"role": "system", "content": fields["system"]}, prompt]

    @classmethod
    def _native_request(cls, fields: Fields) -> dict[str, Any]:
        return {**fields, "messages": None}

    def _content(self, event: Event) -> dict[str, Any]:
        message = native_message(event)
        del message["role"]
        return {"response": message.pop("content")} | message


def native_message(event: Event) -> Message:
    message: Message = {"role": "assistant", "content": event.text}
    if event.thinking:
        message["thinking"] = event.thinking
    if event.tool_calls:
        message["tool_calls"] = event.tool_calls
    return message


def envelope(model: str) -> dict[str, str]:
    return {"model": model, "created_at": datetime.now(UTC).isoformat()}
