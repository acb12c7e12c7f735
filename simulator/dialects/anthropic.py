"""`/v1/messages`."""

import json
from typing import Any

from simulator.dialects.native import ARGUMENTS, Result
from simulator.dialects.openai import OpenAIChat
from simulator.language import Token
from simulator.wire import event


class Anthropic(OpenAIChat):
    can_render = False
    _index, _kind = -1, ""

    def messages(self) -> list[dict[str, Any]]:
        system = [{"role": "system", "content": text} for text in [self.body.get("system")] if text]
        return [*system, *super().messages()]

    def may_think(self) -> bool:
        return (self.body.get("thinking") or {}).get("type") != "disabled"

    def opening(self) -> bytes:
        return event("message_start", message=self.whole(Result([], prompt_tokens=1)))

    def token(self, token: Token) -> bytes:
        frames = b""
        if token.kind != self._kind:
            frames = self._stop_block()
            self._index, self._kind = self._index + 1, token.kind
            empty = (
                _block(token) | {"input": {}}
                if token.kind == "call"
                else _block(token._replace(text=""))
            )
            frames += event("content_block_start", index=self._index, content_block=empty)
        delta = {
            "thought": {"type": "thinking_delta", "thinking": token.text},
            "text": {"type": "text_delta", "text": token.text},
            "call": {"type": "input_json_delta", "partial_json": json.dumps(ARGUMENTS)},
        }[token.kind]
        return frames + event("content_block_delta", index=self._index, delta=delta)

    def closing(self, result: Result) -> bytes:
        whole = self.whole(result)
        ending = event(
            "message_delta", delta={"stop_reason": whole["stop_reason"]}, usage=whole["usage"]
        )
        return self._stop_block() + ending + event("message_stop")

    def error(self, message: str) -> bytes:
        return b""

    def whole(self, result: Result) -> dict[str, Any]:
        usage = {"input_tokens": result.prompt_tokens, "output_tokens": result.answer_tokens}
        if self.spec.is_new:
            usage["input_tokens"] -= result.cached_tokens
            usage["cache_read_input_tokens"] = result.cached_tokens
        reason = {"length": "max_tokens", "stop": "end_turn"}.get(result.reason)
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [*map(_block, result.joined())],
            "stop_reason": "tool_use" if result.of_kind("call") else reason,
            "usage": usage,
        }

    def _stop_block(self) -> bytes:
        return event("content_block_stop", index=self._index) if self._kind else b""


def _block(token: Token) -> dict[str, Any]:
    if token.kind == "call":
        return {"type": "tool_use", "id": "call_1", "name": token.text, "input": ARGUMENTS}
    kind = "thinking" if token.kind == "thought" else "text"
    return {"type": kind, kind: token.text}
