"""`/api/chat` and `/api/generate`. The other dialects build on the first, as Ollama's do."""

from bisect import bisect_left
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

import msgspec

from simulator.language import Token, render, tokenize
from simulator.spec import Spec
from simulator.wire import dump, wrapped_refusal

ARGUMENTS = {"city": "Oslo"}


@dataclass
class Result:
    tokens: list[Token]
    reason: str = ""
    """Empty if the repeat guard stopped it, and then it has no counts."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    durations: dict[str, int] = field(default_factory=dict)

    @property
    def answer_tokens(self) -> int:
        return len(self.tokens) if self.reason else 0

    def of_kind(self, kind: str) -> list[str]:
        return [token.text for token in self.tokens if token.kind == kind]

    def said(self, kind: str = "text") -> str:
        return "".join(self.of_kind(kind))

    def joined(self) -> list[Token]:
        """One token for each kind."""
        return [Token(kind, self.said(kind)) for kind in dict(self.tokens)]


class Chat:
    content_type = "application/x-ndjson"
    streams_by_default = True
    can_render = True

    def __init__(self, body: dict[str, Any], spec: Spec):
        self.id = token_hex(6)
        self.body = body
        self.spec = spec
        self.model = body["model"]
        self.streams = bool(body.get("stream", self.streams_by_default))
        self.is_raw = bool(body.get("raw"))
        self._dropped = 0

    def messages(self) -> list[dict[str, Any]]:
        return list(self.body.get("messages") or ())

    def prompt(self) -> str | None:
        """None asks only for a load or an unload."""
        if not (messages := self.messages()):
            return None
        system = [each for each in messages[: self._dropped] if each.get("role") == "system"]
        messages = system + messages[self._dropped :]
        tools = [
            (each.get("function") or each).get("name", "") for each in self.body.get("tools") or ()
        ]
        if self.spec.uses_llama_server:
            self._check(messages)
        elif "jinja" in self.model:
            return " ".join(str(each.get("content")) for each in messages)
        is_open = "open" in self.model or "jinja" in self.model
        return render(messages, tools, "think" in self.model and self.may_think(), is_open)

    def _check(self, messages: list[dict[str, Any]]) -> None:
        if "jinja" in self.model and any(each.get("role") == "system" for each in messages[1:]):
            cause = "Error: Jinja Exception: System message must be at the beginning."
            raise wrapped_refusal(f"Unable to generate parser for this template.\n{cause}")
        if "text" in self.model and any(each.get("images") for each in messages):
            raise wrapped_refusal("Multimodal data provided, but model does not support it.")

    def prompt_within(self, context: int) -> str:
        """Without as many of the oldest messages as it takes, but never without the last."""

        def fits_without(count: int) -> bool:
            self._dropped = count
            return len(tokenize(self.prompt() or "")) <= context

        counts = range(len(self.messages()) - 1)
        self._dropped = 0 if fits_without(0) else bisect_left(counts, True, key=fits_without)
        return self.prompt() or ""

    def may_think(self) -> bool:
        return self.body.get("think") is not False

    def limit(self) -> int | None:
        limit: int | None = (self.body.get("options") or {}).get("num_predict")
        return limit

    def opening(self) -> bytes:
        return b""

    def token(self, token: Token) -> bytes:
        # With `dump`, a slow core could not make the 50,000 tokens a second of a benchmark.
        return msgspec.json.encode(self.saying([token]) | {"done": False}) + b"\n"

    def closing(self, result: Result) -> bytes:
        last = self.whole(result) | self.saying([])
        return dump({key: value for key, value in last.items() if key != "thinking"}) + b"\n"

    def error(self, message: str) -> bytes:
        return dump({"error": message}) + b"\n"

    def whole(self, result: Result) -> dict[str, Any]:
        if not result.reason:
            return self.saying(result.joined()) | {"done": False}
        counts = {"prompt_eval_count": result.prompt_tokens, "eval_count": result.answer_tokens}
        if self.spec.is_new:
            counts["prompt_eval_cached_count"] = result.cached_tokens
        return (
            self.saying(result.joined())
            | {"done": True, "done_reason": result.reason}
            | counts
            | result.durations
        )

    def saying(self, tokens: list[Token]) -> dict[str, Any]:
        """At most one token of each kind."""
        said = dict(tokens)
        message: dict[str, Any] = {"role": "assistant", "content": said.get("text", "")}
        if thought := said.get("thought"):
            message["thinking"] = thought
        if name := said.get("call"):
            message["tool_calls"] = [
                {"id": "call_1", "function": {"name": name, "arguments": ARGUMENTS}}
            ]
        return self._stamp() | {"message": message}

    def _stamp(self) -> dict[str, Any]:
        return {"model": self.model, "created_at": "2026-01-01T00:00:00.123456789Z"}


class Generate(Chat):
    def messages(self) -> list[dict[str, Any]]:
        system = [{"role": "system", "content": text} for text in [self.body.get("system")] if text]
        asked = {
            "role": "user",
            "content": self.body.get("prompt"),
            "images": self.body.get("images"),
        }
        return [*system, asked] if asked["content"] else []

    def prompt(self) -> str | None:
        return (self.body.get("prompt") or None) if self.is_raw else super().prompt()

    def whole(self, result: Result) -> dict[str, Any]:
        has_context = result.reason and not self.is_raw
        return super().whole(result) | ({"context": [1, 2, 3]} if has_context else {})

    def saying(self, tokens: list[Token]) -> dict[str, Any]:
        said = dict(tokens)
        thought = {"thinking": text} if (text := said.get("thought")) else {}
        return self._stamp() | {"response": said.get("text", "")} | thought
