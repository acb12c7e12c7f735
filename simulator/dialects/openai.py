"""`/v1/chat/completions` and `/v1/completions`."""

import json
from typing import Any

from simulator.dialects.native import ARGUMENTS, Chat, Result
from simulator.language import Token
from simulator.wire import data


class OpenAIChat(Chat):
    content_type = "text/event-stream"
    streams_by_default = False
    _has_spoken = False

    def may_think(self) -> bool:
        return self.body.get("reasoning_effort") != "none"

    def limit(self) -> int | None:
        newer = self.body.get("max_completion_tokens") if self.spec.is_new else None
        limit: int | None = (
            newer or self.body.get("max_tokens") or self.body.get("max_output_tokens")
        )
        return limit

    def token(self, token: Token) -> bytes:
        return data(self._chunk(Result([token]), None))

    def closing(self, result: Result) -> bytes:
        frames = data(self._chunk(Result([]), _reason(result)))
        if (self.body.get("stream_options") or {}).get("include_usage"):
            frames += data(self._chunk(Result([]), None) | {"choices": []} | self._counts(result))
        return frames + b"data: [DONE]\n\n"

    def error(self, message: str) -> bytes:
        return data(self._chunk(Result([]), None) | {"model": ""})

    def whole(self, result: Result) -> dict[str, Any]:
        choice = {"index": 0, "message": _message(result), "finish_reason": _reason(result)}
        return self._envelope("chat.completion", choice) | self._counts(result)

    def _chunk(self, result: Result, reason: str | None) -> dict[str, Any]:
        delta = _message(result)
        if self.spec.uses_llama_server and self._has_spoken:  # it gives the role only once
            delta = {} if reason else {k: v for k, v in delta.items() if k != "role"}
        self._has_spoken = True
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return self._envelope("chat.completion.chunk", choice)

    def _envelope(self, kind: str, choice: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{int(self.id, 16) % 999}",
            "object": kind,
            "created": 1767225600,
            "model": self.model,
            "system_fingerprint": "fp_ollama",
            "choices": [choice],
        }

    def _counts(self, result: Result) -> dict[str, Any]:
        usage = {
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": result.answer_tokens,
            "total_tokens": result.prompt_tokens + result.answer_tokens,
        }
        if not (self.spec.is_new and result.durations):
            return {"usage": usage}
        timings = {
            "cache_n": result.cached_tokens,
            "prompt_ms": result.durations["prompt_eval_duration"] / 1e6,
            "predicted_ms": result.durations["eval_duration"] / 1e6,
        }
        return {"usage": usage, "timings": timings}


class OpenAICompletion(OpenAIChat):
    can_render = False

    def messages(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": self.body.get("prompt")}]

    def token(self, token: Token) -> bytes:
        chunk = self._chunk(Result([token]), None)
        if (self.body.get("stream_options") or {}).get("include_usage"):
            chunk["usage"] = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        return data(chunk)

    def whole(self, result: Result) -> dict[str, Any]:
        return self._chunk(result, result.reason or None) | self._counts(result)

    def _chunk(self, result: Result, reason: str | None) -> dict[str, Any]:
        choice = {"text": result.said(), "index": 0, "finish_reason": reason}
        return self._envelope("text_completion", choice)


def _message(result: Result) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": result.said()}
    if thought := result.said("thought"):
        message["reasoning"] = thought
    for name in result.of_kind("call"):
        function = {"name": name, "arguments": json.dumps(ARGUMENTS)}
        message["tool_calls"] = [
            {"id": "call_1", "index": 0, "type": "function", "function": function}
        ]
    return message


def _reason(result: Result) -> str | None:
    return "tool_calls" if result.of_kind("call") else result.reason or None
