"""How each generation route reads its request and writes its reply."""

import json
from dataclasses import dataclass
from typing import Any

from simulator.language import render

CRASH = "an error was encountered while running the model: unexpected EOF"


@dataclass
class Result:
    text: str
    reason: str
    prompt_tokens: int
    answer_tokens: int
    durations: dict[str, int]


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


class Chat:
    content_type = "application/x-ndjson"
    streams_by_default = True

    def __init__(self, body: dict[str, Any]):
        self.body = body
        self.model = body["model"]

    def prompt(self) -> str | None:
        """None asks only for a load or an unload."""
        return render(self.body["messages"]) if self.body.get("messages") else None

    def limit(self) -> int | None:
        limit: int | None = (self.body.get("options") or {}).get("num_predict")
        return limit

    def opening(self) -> bytes:
        return b""

    def token(self, text: str) -> bytes:
        return dump(self.saying(text) | {"done": False}) + b"\n"

    def closing(self, result: Result) -> bytes:
        return dump(self.whole(result) | self.saying("")) + b"\n"

    def crash(self) -> bytes:
        return dump({"error": CRASH}) + b"\n"

    def whole(self, result: Result) -> dict[str, Any]:
        counts = {"prompt_eval_count": result.prompt_tokens, "eval_count": result.answer_tokens}
        done = {"done": True, "done_reason": result.reason}
        return self.saying(result.text) | done | counts | result.durations

    def saying(self, text: str) -> dict[str, Any]:
        return self._stamp() | {"message": {"role": "assistant", "content": text}}

    def _stamp(self) -> dict[str, Any]:
        return {"model": self.model, "created_at": "2026-01-01T00:00:00.123456789Z"}


class Generate(Chat):
    def prompt(self) -> str | None:
        prompt: str | None = self.body.get("prompt")
        if not prompt or self.body.get("raw"):
            return prompt or None
        system = [{"role": "system", "content": text} for text in [self.body.get("system")] if text]
        return render([*system, {"role": "user", "content": prompt}])

    def saying(self, text: str) -> dict[str, Any]:
        return self._stamp() | {"response": text}


class OpenAIChat(Chat):
    content_type = "text/event-stream"
    streams_by_default = False

    def limit(self) -> int | None:
        limit: int | None = self.body.get("max_tokens") or self.body.get("max_output_tokens")
        return limit

    def token(self, text: str) -> bytes:
        return _data(self._chunk(text, None))

    def closing(self, result: Result) -> bytes:
        frames = _data(self._chunk("", result.reason))
        if (self.body.get("stream_options") or {}).get("include_usage"):
            frames += _data(self._chunk("", None) | {"choices": [], "usage": _usage(result)})
        return frames + b"data: [DONE]\n\n"

    def crash(self) -> bytes:
        return _data(self._chunk("", None) | {"model": ""})

    def whole(self, result: Result) -> dict[str, Any]:
        message = {"role": "assistant", "content": result.text}
        choice = {"index": 0, "message": message, "finish_reason": result.reason}
        return self._envelope("chat.completion", choice) | {"usage": _usage(result)}

    def _chunk(self, text: str, reason: str | None) -> dict[str, Any]:
        delta = {"role": "assistant", "content": text}
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return self._envelope("chat.completion.chunk", choice)

    def _envelope(self, kind: str, choice: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{id(self) // 16 % 999}",
            "object": kind,
            "created": 1767225600,
            "model": self.model,
            "system_fingerprint": "fp_ollama",
            "choices": [choice],
        }


class OpenAICompletion(OpenAIChat):
    def prompt(self) -> str | None:
        return render([{"role": "user", "content": self.body.get("prompt")}])

    def whole(self, result: Result) -> dict[str, Any]:
        return self._chunk(result.text, result.reason) | {"usage": _usage(result)}

    def _chunk(self, text: str, reason: str | None) -> dict[str, Any]:
        return self._envelope(
            "text_completion", {"text": text, "index": 0, "finish_reason": reason}
        )


class Responses(OpenAIChat):
    def prompt(self) -> str | None:
        given = self.body.get("input")
        return render(given if isinstance(given, list) else [{"role": "user", "content": given}])

    def opening(self) -> bytes:
        return _event("response.created", response={"status": "in_progress", "usage": None})

    def token(self, text: str) -> bytes:
        return _event("response.output_text.delta", delta=text)

    def closing(self, result: Result) -> bytes:
        return _event("response.completed", response=self.whole(result))

    def crash(self) -> bytes:
        return b""

    def whole(self, result: Result) -> dict[str, Any]:
        content = [{"type": "output_text", "text": result.text}]
        return {
            "object": "response",
            "status": "completed",
            "model": self.model,
            "output": [{"type": "message", "role": "assistant", "content": content}],
            "usage": {"input_tokens": result.prompt_tokens, "output_tokens": result.answer_tokens},
        }


class Anthropic(OpenAIChat):
    def opening(self) -> bytes:
        message: dict[str, Any] = self.whole(Result("", "", 1, 0, {})) | {"content": []}
        block = {"type": "text", "text": ""}
        return _event("message_start", message=message) + _event(
            "content_block_start", index=0, content_block=block
        )

    def token(self, text: str) -> bytes:
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def closing(self, result: Result) -> bytes:
        whole = self.whole(result)
        delta = {"stop_reason": whole["stop_reason"]}
        return (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=delta, usage=whole["usage"])
            + _event("message_stop")
        )

    def crash(self) -> bytes:
        return b""

    def whole(self, result: Result) -> dict[str, Any]:
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [{"type": "text", "text": result.text}],
            "stop_reason": "max_tokens" if result.reason == "length" else "end_turn",
            "usage": {"input_tokens": result.prompt_tokens, "output_tokens": result.answer_tokens},
        }


BY_PATH: dict[str, type[Chat]] = {
    "/api/chat": Chat,
    "/api/generate": Generate,
    "/v1/chat/completions": OpenAIChat,
    "/v1/completions": OpenAICompletion,
    "/v1/responses": Responses,
    "/v1/messages": Anthropic,
}


def error_body(path: str, status: int, message: str) -> dict[str, Any]:
    kind = {400: "invalid_request_error", 404: "not_found_error"}.get(status, "api_error")
    if path == "/v1/messages":
        return {"type": "error", "error": {"type": kind, "message": message}, "request_id": "req_1"}
    if path.startswith("/v1/"):
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}
    return {"error": message}


def _usage(result: Result) -> dict[str, int]:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": result.answer_tokens,
        "total_tokens": result.prompt_tokens + result.answer_tokens,
    }


def _data(value: object) -> bytes:
    return b"data: " + dump(value) + b"\n\n"


def _event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})
