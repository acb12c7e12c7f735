"""OpenAI's chat completions, and its older completions of a prompt."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby
from types import MappingProxyType
from typing import Any, Self

import msgspec

from app.protocol.codecs.base import (
    ChatCodec,
    Event,
    Fields,
    Message,
    Plain,
    as_sent,
    call_id,
    event_data,
    text_in,
    think_for,
)
from app.protocol.codecs.native import native_message
from app.protocol.replies import ReportedError, Usage, read_line, v1_usage
from app.protocol.wire import encode

GAVE_UP = ("abort", "error")
"""Finish reasons with which vLLM and SGLang end an answer that is not whole."""
OPENAI_OPTIONS = ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}
"""By how their Base64 begins."""


class _Delta(Plain):
    role: str = ""
    content: str = ""
    reasoning: str = ""


class _Choice(Plain):
    index: int
    finish_reason: None
    delta: _Delta = msgspec.field(default_factory=_Delta)
    text: str = ""


class _Token(Plain):
    id: str
    object: str
    created: int
    model: str
    choices: tuple[_Choice]
    system_fingerprint: str = ""


_decode_tokens = msgspec.json.Decoder(_Token).decode_lines


class OpenAICodec(ChatCodec):
    dialect = "openai"
    token_ending = b'"finish_reason":null}]}\n\n'

    option_names = MappingProxyType(
        {"max_tokens": "num_predict", "max_completion_tokens": "num_predict"}
        | {name: name for name in OPENAI_OPTIONS}
    )
    sampling_defaults = MappingProxyType({"temperature": 1.0, "top_p": 1.0})
    _chunk_kind, _reply_kind = "chat.completion.chunk", "chat.completion"

    def __init__(self) -> None:
        self._envelope: dict[str, Any] = {}
        """The answer's ID, model and time, which every chunk repeats."""
        self._wants_usage = False
        self._tool_calls = 0
        self._has_finished = False
        self._has_role = False
        """OpenAI's client joins the strings of all deltas, so the role must come only once."""
        self._calls_read: list[dict[str, Any]] = []
        """Most servers send a tool call in pieces, so they are given out only at the finish."""

    @classmethod
    def _to_native(cls, message: Message) -> Message:
        native = dict(message)
        if isinstance(parts := message.get("content"), list):
            texts = (part["text"] for part in parts if part["type"] == "text")
            native["content"] = "\n\n".join(texts)
            if media := [_base64_of(part) for part in parts if part["type"] != "text"]:
                native["images"] = media
        native.setdefault("content", "")
        if "reasoning" in native:
            native["thinking"] = native.pop("reasoning")
        if calls := message.get("tool_calls"):
            native["tool_calls"] = [*map(_native_call, calls)]
        return native

    @classmethod
    def from_native(cls, message: Message) -> Message:
        openai = {"content": ""} | message
        if images := openai.pop("images", None):
            urls = (
                f"data:image/{_IMAGE_TYPES.get(each[:4], 'png')};base64,{each}" for each in images
            )
            openai["content"] = [
                {"type": "text", "text": openai["content"]},
                *({"type": "image_url", "image_url": {"url": url}} for url in urls),
            ]
        for native_name, name in (("thinking", "reasoning"), ("tool_name", "name")):
            if native_name in openai:
                openai[name] = openai.pop(native_name)
        if calls := message.get("tool_calls"):
            openai["tool_calls"] = [*map(_openai_call, calls)]
        return openai

    @classmethod
    def format(cls, fields: Fields) -> object:
        if not isinstance(wish := as_sent(fields).get("response_format"), dict):
            return fields.get("format")
        described = wish.get("json_schema")
        schema = described.get("schema") if isinstance(described, dict) else None
        return "json" if wish.get("type") == "json_object" else schema

    @classmethod
    def native_messages(cls, given: list[Message]) -> list[Message]:
        """Ollama's templates know a tool's result by the tool's name, and not by the call's ID."""
        messages = [cls._to_native(part) for each in given for part in _in_order(each)]
        calls = (call for message in messages for call in message.get("tool_calls") or ())
        names = {call.get("id"): call["function"]["name"] for call in calls}
        for result in (each for each in messages if each.get("role") == "tool"):
            if name := result.get("name") or names.get(result.get("tool_call_id")):
                result["tool_name"] = name
        return messages

    @classmethod
    def _native_request(cls, fields: Fields) -> dict[str, Any]:
        messages = cls.native_messages(cls.messages(fields))
        effort = fields.get("reasoning", {}).get("effort") or fields.get("reasoning_effort")
        kept = {name: as_sent(fields).get(name) for name in ("tools", "logprobs", "top_logprobs")}
        return kept | {
            "messages": messages,
            "format": cls.format(fields),
            "think": think_for(effort),
        }

    def answering(self, fields: Fields, model: str = "", request_id: str = "") -> Self:
        wishes = fields.get("stream_options")
        self._wants_usage = isinstance(wishes, dict) and bool(wishes.get("include_usage"))
        if model:
            self._envelope = {
                "id": f"chatcmpl-{request_id}",
                "created": int(datetime.now(UTC).timestamp()),
                "model": model,
                "system_fingerprint": "fp_ollama",
            }
        return self

    def start_again(self, has_thought: bool) -> bytes:
        return self.encode(Event(thinking="\n\n")) * has_thought

    def splice(self, frame: bytes) -> bytes:
        data = event_data(frame)
        if not data.startswith(b"{") or "id" not in self._envelope:
            return frame
        match chunk := read_line(data):
            case {"choices": [{"delta": dict(delta)}]} if self._has_role:
                delta.pop("role", None)
        return self.frame(chunk | {"id": self._envelope["id"]})

    def encode(self, event: Event) -> bytes:
        envelope = self._envelope | {"object": self._chunk_kind}
        frames = self.frame(envelope | {"choices": [self._choice("delta", event)]})
        if not event.is_last:
            return frames
        if self._wants_usage:
            frames += self.frame(envelope | {"choices": [], "usage": _counts(event.usage)})
        return frames + b"data: [DONE]\n\n"

    def encode_reply(self, event: Event) -> bytes:
        answer = {"object": self._reply_kind, "choices": [self._choice("message", event)]}
        return encode(self._envelope | answer | {"usage": _counts(event.usage)})

    def missing_end(self) -> bytes:
        return b"data: [DONE]\n\n" * self._has_finished

    def decode_tokens(self, frames: bytes) -> list[tuple[str, str]]:
        lines = frames.removeprefix(b"data:").replace(b"\ndata:", b"")
        choices = [each.choices[0] for each in _decode_tokens(lines)]
        self._has_role |= bool(choices[0].delta.role)  # it comes in the first delta, if at all
        return [(each.delta.content or each.text, each.delta.reasoning) for each in choices]

    def _choice(self, key: str, event: Event) -> dict[str, Any]:
        message = self.from_native(native_message(event))
        if key == "delta" and self._has_role:
            del message["role"]
        self._has_role = True
        for call in message.get("tool_calls", ()):
            call["id"] = call_id(call)
            call["index"], self._tool_calls = self._tool_calls, self._tool_calls + 1
        has_called = self._tool_calls and event.finish_reason == "stop"
        reason = "tool_calls" if has_called else event.finish_reason
        choice = {"index": 0, key: message, "finish_reason": reason or None}
        logprobs = (event.native_fields or {}).get("logprobs")
        return choice | {"logprobs": {"content": logprobs}} if logprobs else choice

    def _decode(self, frame: bytes) -> Event:
        data = event_data(frame)
        if not data or data == b"[DONE]":
            return Event(is_last=bool(data))
        chunk = read_line(data)
        # This is all that is left of an error that Ollama swallowed.
        if chunk.get("model") == "" and chunk.get("system_fingerprint") == "fp_ollama":
            raise ReportedError("model runner has unexpectedly stopped")
        self._envelope, event = chunk, self._event(chunk)
        if event.finish_reason in GAVE_UP:
            raise ReportedError(f"the server ended the answer with `{event.finish_reason}`")
        self._has_finished |= bool(event.finish_reason)
        return event

    def _event(self, value: dict[str, Any]) -> Event:
        choice = (value.get("choices") or [{}])[0]
        message = choice.get("delta") or choice.get("message") or {}
        self._has_role |= bool(message.get("role"))
        event = Event(
            text_in(message.get("content") or choice.get("text")),
            text_in(message.get("reasoning") or message.get("reasoning_content")),
            finish_reason=text_in(choice.get("finish_reason")),
        )
        if value.get("usage") or value.get("timings"):
            event.usage = v1_usage(value.get("usage") or {}, value.get("timings"))
        for piece in message.get("tool_calls") or ():
            self._add_to_calls(piece)
            event.is_opaque = True
        if self._calls_read and event.finish_reason:
            calls, self._calls_read, event.is_opaque = self._calls_read, [], True
            is_cut = event.finish_reason == "length" and not _is_whole(calls[-1])
            with suppress(ValueError, RecursionError):
                event.tool_calls = [*map(_native_call, calls[:-1] if is_cut else calls)]
                event.is_opaque = is_cut
        return event

    def _add_to_calls(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or {}
        id_, name = piece.get("id") or "", function.get("name") or ""
        same = (e for e in reversed(self._calls_read) if e.get("index") == piece.get("index"))
        call = next(same, None)
        # Some servers give every call the same index, or none.
        if call is None or (name and _is_another(call, piece)):
            begun = {"function": function | {"name": "", "arguments": ""}}
            self._calls_read.append(call := piece | begun)
        if id_ and id_ != call.get("id"):  # some repeat the ID and the name in every piece
            call["id"] = (call.get("id") or "") + id_
        if name != call["function"]["name"]:
            call["function"]["name"] += name
        call["function"]["arguments"] += function.get("arguments") or ""


class CompletionsCodec(OpenAICodec):
    _chunk_kind = _reply_kind = "text_completion"

    @classmethod
    def _native_request(cls, fields: Fields) -> dict[str, Any]:
        top = fields.get("logprobs")
        logprobs = {"logprobs": True, "top_logprobs": top} if top else {}
        return {"prompt": fields.get("prompt", ""), "suffix": fields.get("suffix")} | logprobs

    def _choice(self, key: str, event: Event) -> dict[str, Any]:
        return {"text": event.text, "index": 0, "finish_reason": event.finish_reason or None}


def _in_order(message: Message) -> list[Message]:
    """A native message has its images together. To keep text between them, Ollama splits it."""
    if message.get("role") != "user" or not isinstance(parts := message.get("content"), list):
        return [message]
    runs_of_media = sum(is_media for is_media, _ in groupby(e["type"] != "text" for e in parts))
    return [message | {"content": [each]} for each in parts] if runs_of_media > 1 else [message]


def _is_whole(call: dict[str, Any]) -> bool:
    try:
        json.loads(call["function"]["arguments"])
    except (ValueError, RecursionError):
        return False
    return True


def _is_another(call: dict[str, Any], piece: dict[str, Any]) -> bool:
    is_repeat = piece.get("id") and piece["id"] == call.get("id")
    has_more = piece["function"].get("arguments") or not is_repeat
    return piece.get("index") is None or bool(has_more and _is_whole(call))


def _native_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.loads(call["function"].get("arguments") or "{}")
    return {key: value for key, value in call.items() if key != "index"} | {
        "function": call["function"] | {"arguments": arguments}
    }


def _openai_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"].get("arguments", {}), ensure_ascii=False)
    return {"type": "function"} | call | {"function": call["function"] | {"arguments": arguments}}


def _base64_of(part: dict[str, Any]) -> str:
    if part["type"] == "input_audio":
        return str(part["input_audio"]["data"])
    url = part["image_url"]["url"] if isinstance(part["image_url"], dict) else part["image_url"]
    return str(url.split("base64,", 1)[1])


def _counts(usage: Usage | None) -> dict[str, int]:
    prompt, answer = (usage.prompt_tokens, usage.answer_tokens) if usage else (0, 0)
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
