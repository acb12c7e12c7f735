"""Carries a cut answer on: render the prompt, append the text so far, and generate raw.

A trailing assistant message would be simpler, but most templates close it, and the model then
starts a new answer.
"""

import re
from dataclasses import replace

from app.ollama import routes
from app.ollama.bodies import fold
from app.ollama.chats import CHAT_ROUTES
from app.ollama.codecs.base import ChatCodec
from app.ollama.codecs.native import NativeCodec
from app.ollama.replies import Usage
from app.ollama.requests import Request
from app.ollama.transcript import Transcript
from app.ollama.wire import encode

_REPEAT_GUARD = 30
"""Ollama ends a stream, with no error, when one token repeats more often than this."""
_UNSAFE_FIELDS = (
    "tools",
    "format",
    "response_format",
    "think",
    "reasoning",
    "reasoning_effort",
    "images",
    "logprobs",
)
_HARMLESS_VALUES = ({"type": "text"}, "none", {"effort": "none"})


def hit_repeat_guard(transcript: Transcript) -> bool:
    tail = transcript.pieces[-_REPEAT_GUARD:]
    return len(tail) == _REPEAT_GUARD and len({piece.strip() for piece in tail}) == 1


def not_resumable_reason(request: Request, transcript: Transcript) -> str:
    """Why this stream cannot safely be continued; empty if it can."""
    if request.route not in CHAT_ROUTES:
        return f"streams on {request.route.path} cannot be continued"
    fields = request.json().fields
    for name in _UNSAFE_FIELDS:
        if fields.get(name) and fields[name] not in _HARMLESS_VALUES:
            return f"a request with {name} cannot be continued"
    if isinstance(messages := fields.get("messages"), list) and any(map(_has_media, messages)):
        return "a request with images cannot be continued"
    if transcript.finished:
        return "the answer was stopped just as it ended"
    if transcript.not_resumable_reason:
        return f"an answer that has {transcript.not_resumable_reason} cannot be continued"
    return ""


class Continuation:
    """The requests for one more leg of an answer, and its frames in the client's dialect."""

    def __init__(self, request: Request, transcript: Transcript):
        self._request = request
        self._fields = request.json().fields
        assert isinstance(transcript.codec, ChatCodec)
        self._transcript = transcript
        self._codec = transcript.codec.answering(self._fields)
        self._tokens_before = transcript.tokens
        self._text = "".join(transcript.pieces)
        self._exhausted = False
        # A model starts its next word with a space, even if the text already ends in one.
        self._owes_no_space = bool(re.search(r"\S \Z", self._text[-2:]))
        self._decoder = NativeCodec()
        self.usage = Usage()
        """Of this leg alone, once it has ended."""

    def raw_prompt(self) -> str | None:
        """The prompt, if the client already rendered it."""
        is_raw = self._request.route is routes.GENERATE and self._fields.get("raw")
        return str(self._fields.get("prompt", "")) if is_raw else None

    def render_request(self) -> Request:
        """With a limit, since an old server will answer it instead of rendering it."""
        options = self._codec.options(self._fields) | {"num_predict": 1}
        return self._request.overriding(self._codec.option_fields(options))

    def generate_request(self, prompt: str, max_tokens: int | None) -> Request:
        body = self._codec.native_fields(self._fields)
        if max_tokens:
            # Zero would mean no limit. One token, which is dropped, still brings a final frame.
            self._exhausted = max_tokens <= self._tokens_before
            body["options"]["num_predict"] = max(max_tokens - self._tokens_before, 1)
        body |= {"model": self._request.model, "prompt": prompt + self._text}
        return Request(routes.GENERATE, encode(body | {"raw": True, "think": False}))

    def translate(self, frame: bytes, elapsed: float) -> bytes:
        """Adds a frame to the transcript. `elapsed` is the time since the first leg began."""
        event = self._decoder.decode(frame)
        if self._exhausted:
            event.text = ""
        if event.text and self._owes_no_space:
            event.text, self._owes_no_space = event.text.removeprefix(" "), False
        if not event.text and not event.is_last:
            return b""
        if event.usage:
            self.usage, event.usage = event.usage, self._totals(event.usage, elapsed)
        self._transcript.add(event)
        return self._codec.encode(event)

    def _totals(self, leg: Usage, elapsed: float) -> Usage:
        before = self._tokens_before
        answer_tokens = before + (0 if self._exhausted else leg.answer_tokens)
        # The first leg's timings died with it. Scaling keeps tokens per second true.
        answer_seconds = leg.answer_seconds * answer_tokens / max(leg.answer_tokens, 1)
        return replace(
            leg,
            prompt_tokens=max(leg.prompt_tokens - before, 0),  # it read the answer so far
            answer_tokens=answer_tokens,
            answer_seconds=min(answer_seconds, elapsed),
            total_seconds=elapsed,
        )


def _has_media(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    if any(value for key, value in message.items() if fold(key) == "images"):
        return True
    parts = message.get("content")
    return isinstance(parts, list) and any(
        not isinstance(part, dict) or part.get("type") != "text" for part in parts
    )
