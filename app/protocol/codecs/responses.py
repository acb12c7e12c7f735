"""OpenAI's responses: named and numbered events, about a list of output items."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, Self

from app.protocol.codecs import responses_requests, responses_tools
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

Item = dict[str, Any]

_TEXT, _THOUGHT = "response.output_text.delta", "response.reasoning_summary_text.delta"
_ADDED, _DONE = "response.output_item.added", "response.output_item.done"
_OPENING = ("response.created", "response.in_progress")
_LAST = ("response.completed", "response.incomplete")


class ResponsesCodec(TextCodec):
    dialect = "responses"
    option_names = MappingProxyType(
        {"max_output_tokens": "num_predict", "temperature": "temperature", "top_p": "top_p"}
    )
    sampling_defaults = MappingProxyType({"temperature": 1.0})

    def __init__(self) -> None:
        self._response: dict[str, Any] = {}
        self._request: Fields = {}
        self._sequence = 0
        self._items: list[Item] = []
        """Those that are done, which the last event repeats."""
        self._open: Item = {}
        self._said: list[str] = []
        """In the open item, which its closing events repeat."""
        self._earlier_items: list[Item] = []
        """Those that came before the run that is being spliced in."""

    @classmethod
    def error_frame(cls, error: ApiError, request_id: str) -> bytes:
        # The API defines a flat event, but its Python client raises only on a nested error.
        nested = error.backend_error or cls.error(error, request_id)
        code = nested["error"].get("code") if isinstance(nested["error"], dict) else None
        flat = {"type": "error", "code": str(code or "server_error"), "message": str(error)}
        return named_event(nested | flat)

    @classmethod
    def _native_request(cls, fields: Fields) -> dict[str, Any]:
        return responses_requests.to_native(fields)

    def answering(self, fields: Fields, model: str = "", request_id: str = "") -> Self:
        self._request = fields
        self._response = self._response or {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(datetime.now(UTC).timestamp()),
            "model": model or fields.get("model"),
            "tools": fields.get("tools", []),
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }
        return self

    def encode(self, event: Event) -> bytes:
        return b"".join(map(self._emit, self._events_for(event)))

    def encode_reply(self, event: Event) -> bytes:
        self.encode(event)  # gathers the items
        return encode(self._completed(event.usage))

    def start_again(self, has_thought: bool) -> bytes:
        frames = b"".join(map(self._emit, self._close_item()))
        self._earlier_items = [*self._items]
        return frames

    def splice(self, frame: bytes) -> bytes:
        if not (data := event_data(frame)):
            return frame
        value = read_line(data)
        if value.get("type") in _OPENING and self._sequence:
            return b""
        if isinstance(value.get("output_index"), int):
            value["output_index"] += len(self._earlier_items)
        if isinstance(response := value.get("response"), dict):
            response["id"] = self._response.get("id")
            response["output"] = [*self._earlier_items, *(response.get("output") or ())]
        return named_event({"type": ""} | value | {"sequence_number": self._sequence})

    def _events_for(self, event: Event) -> Iterator[Item]:
        """Each must be emitted before the next is made, since that changes the open item."""
        for kind in () if self._sequence else _OPENING:
            yield {
                "type": kind,
                "response": self._response | {"status": "in_progress", "output": []},
            }
        if event.thinking:
            if self._open.get("type") != "reasoning":
                yield from self._open_item("rs", {"type": "reasoning", "summary": []})
            yield self._about_item(_THOUGHT, summary_index=0, delta=event.thinking)
        if event.text:
            if self._open.get("type") != "message":
                item: Item = {"type": "message", "role": "assistant", "content": []}
                yield from self._open_item("msg", item)
                added = "response.content_part.added"
                yield self._about_item(added, content_index=0, part=_part(""))
            yield self._about_item(_TEXT, content_index=0, delta=event.text, logprobs=[])
        for call in event.tool_calls:
            item = responses_tools.call_item(self._request, call["function"]["name"])
            item["call_id"], arguments = call_id(call), call["function"].get("arguments") or {}
            if item["type"] == "function_call":
                yield from self._open_item("fc", item | {"arguments": ""})
                delta = json.dumps(arguments)
                yield self._about_item("response.function_call_arguments.delta", delta=delta)
            else:
                yield from self._open_item("ts", item | {"arguments": arguments})
            yield from self._close_item()
        if event.is_last:
            yield from self._close_item()
            yield {"type": "response.completed", "response": self._completed(event.usage)}

    def _open_item(self, prefix: str, item: Item) -> Iterator[Item]:
        yield from self._close_item()
        index = len(self._items)
        item |= {"id": f"{prefix}_{self._response.get('id')}_{index}", "status": "in_progress"}
        yield {"type": _ADDED, "output_index": index, "item": item}

    def _close_item(self) -> Iterator[Item]:
        if not self._open:
            return
        text, item = "".join(self._said), self._open | {"status": "completed"}
        if item["type"] == "reasoning":
            item |= {"summary": [{"type": "summary_text", "text": text}], "encrypted_content": text}
            yield self._about_item(
                "response.reasoning_summary_text.done", summary_index=0, text=text
            )
        elif item["type"] == "message":
            item["content"] = [_part(text)]
            yield self._about_item(
                "response.output_text.done", content_index=0, text=text, logprobs=[]
            )
            yield self._about_item("response.content_part.done", content_index=0, part=_part(text))
        elif item["type"] == "function_call":
            item["arguments"] = text
            yield self._about_item("response.function_call_arguments.done", arguments=text)
        yield {"type": _DONE, "output_index": len(self._items), "item": item}

    def _about_item(self, kind: str, **fields: object) -> Item:
        place = {"item_id": self._open.get("id"), "output_index": len(self._items)}
        return {"type": kind} | place | fields

    def _completed(self, usage: Usage | None) -> dict[str, Any]:
        usage = usage or Usage()
        counts = {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.answer_tokens,
            "total_tokens": usage.prompt_tokens + usage.answer_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return self._response | {"status": "completed", "output": self._items, "usage": counts}

    def _emit(self, value: Item) -> bytes:
        self._follow(value := value | {"sequence_number": self._sequence})
        return named_event(value)

    def _follow(self, value: Item) -> None:
        kind = value.get("type")
        if "delta" in value:
            self._said.append(text_in(value["delta"]))
        elif kind == _ADDED:
            self._open, self._said = {"type": ""} | value["item"], []
        elif kind == _DONE:
            self._items.append(value["item"])
            self._open = {}
        elif kind == "response.created":
            self._response = {} | value["response"]
        self._sequence += 1

    def _decode(self, frame: bytes) -> Event:
        if not (data := event_data(frame)):
            return Event()
        value = read_line(data)
        kind, response = value.get("type"), value.get("response") or {}
        if kind in ("error", "response.failed"):
            raise ReportedError(message_of(response.get("error") or value))
        self._follow(value)
        if kind == _TEXT:
            return Event(text=text_in(value["delta"]))
        if kind == _THOUGHT:
            return Event(thinking=text_in(value["delta"]))
        if kind in _LAST:
            counts = response.get("usage")
            return Event(usage=v1_usage(counts) if counts else None, is_last=True)
        is_other_item = kind == _ADDED and self._open["type"] not in ("message", "reasoning")
        # Once its text is closed, the answer has no place where more could go.
        reason = "stop" if kind == "response.output_text.done" else ""
        return Event(is_opaque=is_other_item or "delta" in value, finish_reason=reason)


def _part(text: str) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
