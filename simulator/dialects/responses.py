"""`/v1/responses`."""

import json
from typing import Any

from simulator.dialects.native import ARGUMENTS, Result
from simulator.dialects.openai import OpenAIChat
from simulator.language import Token
from simulator.wire import event

_DELTAS = {
    "thought": "reasoning_summary_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class Responses(OpenAIChat):
    can_render = False
    _sequence, _index = -1, -1
    _open: Token | None = None

    def messages(self) -> list[dict[str, Any]]:
        given, instructions = self.body.get("input"), self.body.get("instructions")
        items = given if isinstance(given, list) else [{"role": "user", "content": given}]
        system = [{"role": "system", "content": instructions}] if instructions else []
        return [*system, *(item for item in items if "role" in item)]

    def may_think(self) -> bool:
        return (self.body.get("reasoning") or {}).get("effort") != "none"

    def opening(self) -> bytes:
        response = self.whole(Result([])) | {"status": "in_progress", "usage": None}
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def token(self, token: Token) -> bytes:
        frames = b""
        if not self._open or self._open.kind != token.kind:
            frames = self._close_item()
            self._index, self._open = self._index + 1, token._replace(text="")
            item = self._item(token)
            item |= {
                key: type(item[key])() for key in ("content", "summary", "arguments") if key in item
            }
            frames += self._event("output_item.added", output_index=self._index, item=item)
            if token.kind == "text":
                frames += self._about_item("content_part.added", part=_part(""))
        self._open = token._replace(text=self._open.text + token.text)
        delta = json.dumps(ARGUMENTS) if token.kind == "call" else token.text
        return frames + self._about_item(f"{_DELTAS[token.kind]}.delta", delta=delta, logprobs=[])

    def closing(self, result: Result) -> bytes:
        return self._close_item() + self._event("completed", response=self.whole(result))

    def error(self, message: str) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": message}}
        return self._event("failed", response=self.whole(Result([])) | failed) * self.spec.is_new

    def whole(self, result: Result) -> dict[str, Any]:
        cached = {"cached_tokens": result.cached_tokens * self.spec.is_new}
        counts = {"input_tokens": result.prompt_tokens, "output_tokens": result.answer_tokens}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "status": "completed",
            "model": self.model,
            "output": [*map(self._item, result.joined())],
            "usage": counts
            | {"total_tokens": sum(counts.values()), "input_tokens_details": cached},
        }

    def _item(self, token: Token) -> dict[str, Any]:
        item = {"id": f"{token.kind}_{self.id}"}
        if token.kind == "thought":
            return item | {
                "type": "reasoning",
                "summary": [{"type": "summary_text", "text": token.text}],
            }
        if token.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(token.text)]}
        call = {"call_id": "call_1", "name": token.text, "arguments": json.dumps(ARGUMENTS)}
        return item | {"type": "function_call"} | call

    def _close_item(self) -> bytes:
        if not (token := self._open):
            return b""
        said = (
            {"arguments": json.dumps(ARGUMENTS)} if token.kind == "call" else {"text": token.text}
        )
        frames = self._about_item(f"{_DELTAS[token.kind]}.done", logprobs=[], **said)
        return frames + self._event(
            "output_item.done", output_index=self._index, item=self._item(token)
        )

    def _about_item(self, kind: str, **fields: object) -> bytes:
        assert self._open
        place = {"item_id": self._item(self._open)["id"], "content_index": 0, "summary_index": 0}
        return self._event(kind, output_index=self._index, **place, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return event(f"response.{kind}", sequence_number=self._sequence, **fields)


def _part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}
