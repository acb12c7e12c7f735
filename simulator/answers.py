"""Builds requests and reads answers in every dialect, apart from Corral's own readers."""

import json
from typing import Any

CHATTING = ["/api/chat", "/api/generate", "/v1/chat/completions"]
GENERATING = [*CHATTING, "/v1/completions", "/v1/responses", "/v1/messages"]


def body_for(
    path: str,
    text: str = "hi",
    model: str | None = "m",
    stream: bool | None = True,
    limit: int | None = None,
    **extra: Any,
) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model, "stream": stream}
    if path in ("/api/generate", "/v1/completions"):
        body["prompt"] = text
    elif path == "/v1/responses":
        body["input"] = text
    else:
        body["messages"] = [{"role": "user", "content": text}]
    if path == "/v1/messages":
        limit = limit or 100_000
    if limit and path.startswith("/api/"):
        extra["options"] = {"num_predict": limit} | extra.get("options", {})
    elif limit:
        body["max_output_tokens" if path == "/v1/responses" else "max_tokens"] = limit
    return body | extra


class Answer:
    """Reading one also checks that its frames fit together."""

    def __init__(self, raw: bytes):
        self.frames: list[dict[str, Any]] = []
        self.error: str | None = None
        self.text = self.thought = ""
        self.calls: list[str] = []
        """The names of the tools that it called."""
        self.is_complete = False
        self._is_event_stream = raw.startswith((b"data:", b":"))
        self._parts = 0
        self._is_part_open = False
        for line in raw.decode().split("\n"):
            line = line.removeprefix("data: ")
            if line and not line.startswith(("event:", ":")):
                assert not self.is_complete, "something follows the final frame"
                assert self.error is None, "something follows the error"
                self._take(line)

    def _take(self, line: str) -> None:
        if line == "[DONE]":
            self.is_complete = True
            return
        self.frames.append(frame := json.loads(line))
        if error := frame.get("error"):
            self.error = error if isinstance(error, str) else error["message"]
        elif "done" in frame:
            self._take_message(frame.get("message") or frame | {"content": frame["response"]})
            self.is_complete = frame["done"]
        elif "choices" in frame:
            for choice in frame["choices"]:
                self._take_message(
                    choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
                )
                self.is_complete = not self._is_event_stream
        elif frame.get("type") == "message" or frame.get("object") == "response":
            self._take_parts(frame.get("content") or frame.get("output") or [])
            self.is_complete = True
        else:
            self._take_event(frame)

    def _take_message(self, message: dict[str, Any]) -> None:
        self.text += message.get("content") or ""
        self.thought += message.get("thinking") or message.get("reasoning") or ""
        self.calls += [call["function"]["name"] for call in message.get("tool_calls", ())]

    def _take_parts(self, parts: list[dict[str, Any]]) -> None:
        for part in parts:
            self.text += _text_of(part)
            self.thought += part.get("thinking", "") + "".join(
                each["text"] for each in part.get("summary", ())
            )
            self.calls += [part["name"]] if "name" in part else []

    def _take_event(self, frame: dict[str, Any]) -> None:
        kind, delta = frame["type"], frame.get("delta")
        assert frame.get("sequence_number", len(self.frames) - 1) == len(self.frames) - 1
        assert kind not in ("message_start", "response.created") or len(self.frames) == 1
        if kind in ("content_block_start", "response.output_item.added"):
            assert not self._is_part_open
            self._parts, self._is_part_open = self._parts + 1, True
            self._take_parts([frame.get("content_block") or frame["item"]])
        if (index := frame.get("index", frame.get("output_index"))) is not None:
            assert (index, self._is_part_open) == (self._parts - 1, True)
        if kind in ("content_block_stop", "response.output_item.done"):
            self._is_part_open = False
        elif kind == "content_block_delta":
            self._take_parts([frame["delta"]])
        elif kind == "response.output_text.delta":
            self.text += str(delta)
        elif kind == "response.reasoning_summary_text.delta":
            self.thought += str(delta)
        elif kind == "response.completed":
            output = frame["response"]["output"]
            assert (len(output), "".join(map(_text_of, output))) == (self._parts, self.text)
            assert frame["response"]["id"] == self.frames[0]["response"]["id"]
        self.is_complete = kind in ("message_stop", "response.completed")
        assert not (self.is_complete and self._is_part_open)


def _text_of(part: dict[str, Any]) -> str:
    return str(part.get("text") or "".join(each["text"] for each in part.get("content") or ()))
