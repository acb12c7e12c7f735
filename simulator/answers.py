"""Builds requests and reads answers in every dialect, apart from Corral's own readers."""

import json
from typing import Any

CONTINUABLE = ["/api/chat", "/api/generate", "/v1/chat/completions"]
GENERATING = [*CONTINUABLE, "/v1/completions", "/v1/responses", "/v1/messages"]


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
    def __init__(self, raw: bytes):
        self.frames: list[dict[str, Any]] = []
        self.error: str | None = None
        self.text, self.is_complete = "", False
        for line in raw.decode().split("\n"):
            line = line.removeprefix("data: ")
            if line and not line.startswith("event:"):
                assert not self.is_complete, "something follows the final frame"
                assert self.error is None, "something follows the error"
                self._take(line)

    def _take(self, line: str) -> None:
        if line == "[DONE]":
            self.is_complete = True
            return
        self.frames.append(frame := json.loads(line))
        kind = frame.get("type", "")
        if error := frame.get("error"):
            self.error = error if isinstance(error, str) else error["message"]
        elif "done" in frame:
            self.text += frame["message"]["content"] if "message" in frame else frame["response"]
            self.is_complete = frame["done"]
        elif choices := frame.get("choices"):
            said = choices[0].get("delta") or choices[0].get("message")
            self.text += said["content"] if said else choices[0]["text"]
            self.is_complete = "usage" in frame
        elif kind in ("content_block_delta", "response.output_text.delta"):
            self.text += frame["delta"] if kind.startswith("response") else frame["delta"]["text"]
        elif kind == "message" or frame.get("object") == "response":
            self.text = (frame["output"][0] if "output" in frame else frame)["content"][0]["text"]
            self.is_complete = True
        else:
            self.is_complete = kind in ("message_stop", "response.completed")
