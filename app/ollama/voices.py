"""Says a native reply again, as the route that the client called would have said it."""

from typing import Any

from app.ollama import routes
from app.ollama.dialects import Dialect, encode
from app.ollama.frames import EVENT_STREAM, NDJSON
from app.ollama.routes import Route

Line = dict[str, Any]

_THOUGHT_AND_CALLS = ("thinking", "tool_calls")


class Encoder:
    def __init__(self, route: Route, fields: dict[str, Any], envelope: dict[str, Any]):
        """`envelope` is laid over each frame: the model's name and, for OpenAI, the answer's ID."""
        self._route = route
        self._envelope = envelope
        wishes = fields.get("stream_options")
        self._wants_usage = isinstance(wishes, dict) and wishes.get("include_usage")
        self.content_type = NDJSON if route.dialect is Dialect.NATIVE else EVENT_STREAM

    def frames(self, line: Line) -> list[bytes]:
        """`line` is from `/api/chat` or `/api/generate`."""
        if self._route.dialect is Dialect.NATIVE:
            return [Dialect.NATIVE.frame(self._native(line))]
        envelope = self._envelope | {"object": "chat.completion.chunk"}
        frames = [Dialect.OPENAI.frame(envelope | {"choices": [_choice("delta", line)]})]
        if not line.get("done"):
            return frames
        if self._wants_usage:
            frames.append(Dialect.OPENAI.frame(envelope | {"choices": [], "usage": _usage(line)}))
        return [*frames, b"data: [DONE]\n\n"]

    def whole(self, line: Line) -> bytes:
        if self._route.dialect is Dialect.NATIVE:
            return encode(self._native(line))
        answer = {"object": "chat.completion", "choices": [_choice("message", line)]}
        return encode(self._envelope | answer | {"usage": _usage(line)})

    def _native(self, line: Line) -> Line:
        said = _message_in(line)
        rest = {
            k: v for k, v in line.items() if k not in ("message", "response", *_THOUGHT_AND_CALLS)
        }
        if self._route is routes.CHAT:
            return rest | {"message": said} | self._envelope
        extras = {name: said[name] for name in _THOUGHT_AND_CALLS if name in said}
        return rest | {"response": said.get("content", "")} | extras | self._envelope


def _message_in(line: Line) -> dict[str, Any]:
    extras = {name: line[name] for name in _THOUGHT_AND_CALLS if name in line}
    return line.get("message") or {
        "role": "assistant",
        "content": line.get("response", ""),
        **extras,
    }


def _choice(key: str, line: Line) -> dict[str, Any]:
    said = _message_in(line)
    message = {"role": "assistant", "content": said.get("content", "")}
    if said.get("thinking"):
        message["reasoning"] = said["thinking"]
    reason = (line.get("done_reason") or "stop") if line.get("done") else None
    return {"index": 0, key: message, "finish_reason": reason}


def _usage(line: Line) -> dict[str, int]:
    prompt, answer = line.get("prompt_eval_count", 0), line.get("eval_count", 0)
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
