"""Reads a stream as it passes: its text, its counts, and whether it is complete."""

from typing import Any

from app.ollama.dialects import Dialect
from app.ollama.replies import (
    InvalidReply,
    ReportedError,
    Usage,
    message_of,
    read_line,
    usage_of,
    v1_usage,
)

_MAX_KEPT = 32 * 2**20
"""Bytes of frames, about 250,000 tokens, past which the text is no longer kept."""
_TOKEN_ENDINGS = {
    Dialect.NATIVE: (b'"done":false}\n',),
    Dialect.OPENAI: (b'"finish_reason":null}]}\n\n',),
}
_ORDINARY_SIZE = 1024
_READ_AT_ONCE = 64


class Transcript:
    """What one streamed answer has said so far.

    Call `flush` before using anything but `finished`: ordinary tokens are only set aside as
    they pass, because reading many at a time costs far less than reading each alone.
    """

    def __init__(self, dialect: Dialect):
        self._read = {Dialect.NATIVE: self._read_line, Dialect.OPENAI: self._read_chunk}.get(
            dialect, self._read_event
        )
        self._token_ending = _TOKEN_ENDINGS.get(dialect, ())
        self._unread: list[bytes] = []
        self._size = 0
        self.pieces: list[str] = []
        self.tokens = 0
        """Frames with content. One frame can hold several tokens, so this may fall short."""
        self.latest: dict[str, Any] = {}
        self.not_resumable_reason = ""
        """What it contains, if anything, that `pieces` cannot carry to another backend."""
        self.finished = False
        self.usage = Usage()

    def defer(self, chunk: bytes) -> bool:
        """Takes a chunk that is exactly one ordinary token, as nearly all are."""
        if not (
            chunk.endswith(self._token_ending)
            and len(chunk) < _ORDINARY_SIZE
            and chunk.find(b"\n") >= len(chunk) - 2
            and b'"model":""' not in chunk
        ):
            return False
        self._unread.append(chunk)
        if len(self._unread) >= _READ_AT_ONCE:
            self.flush()
        return True

    def flush(self) -> None:
        unread, self._unread = self._unread, []
        try:
            for frame in unread:
                self.read(frame)
        except (InvalidReply, ReportedError):
            self.not_resumable_reason = "a frame that cannot be read"

    def read(self, frame: bytes) -> None:
        if self._unread:
            self.flush()
        try:
            piece = self._read(frame)
        except (InvalidReply, AttributeError, LookupError, TypeError):
            if frame.strip():
                raise InvalidReply from None
            return
        if piece:
            self.tokens += 1
            self._size += len(frame)
            if self._size < _MAX_KEPT:
                self.pieces.append(piece)
            else:
                self.not_resumable_reason = "too much text"

    def final_usage(self) -> Usage:
        """An OpenAI stream has counts only if the client asked for them."""
        self.usage.answer_tokens = self.usage.answer_tokens or self.tokens
        return self.usage

    def _read_line(self, frame: bytes) -> str:
        line = self.latest = read_line(frame)
        message = line.get("message") or line
        if message.get("thinking") or message.get("tool_calls") or "image" in line:
            self.not_resumable_reason = "thinking, a tool call or an image"
        if line.get("done"):
            self.finished, self.usage = True, usage_of(frame)
        return str(message.get("content") or line.get("response") or "")

    def _read_chunk(self, frame: bytes) -> str:
        data = _data_of(frame)
        if data == b"[DONE]":
            self.finished = True
        if self.finished or not data:
            return ""
        chunk = read_line(data)
        if chunk.get("model") == "":  # all that is left of an error that Ollama swallowed
            raise ReportedError("model runner has unexpectedly stopped")
        self.latest = chunk
        if chunk.get("usage"):
            self.usage = v1_usage(chunk["usage"])
        if not chunk.get("choices"):
            return ""
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        if delta.get("reasoning") or delta.get("tool_calls"):
            self.not_resumable_reason = "thinking or a tool call"
        if choice.get("finish_reason"):
            self.not_resumable_reason = "its finish reason already"
        return str(delta.get("content") or choice.get("text") or "")

    def _read_event(self, frame: bytes) -> str:
        if not (data := _data_of(frame)):
            return ""
        event = read_line(data)
        kind = event.get("type")
        if kind == "error":
            raise ReportedError(message_of(event))
        if usage := (event.get("response") or event).get("usage"):
            self.usage = v1_usage(usage)
        if kind in ("message_stop", "response.completed", "response.incomplete", "response.failed"):
            self.finished = True
        delta = event.get("delta")
        return str((delta.get("text") if isinstance(delta, dict) else delta) or "")


def _data_of(event: bytes) -> bytes:
    """Ollama puts an event's data on one line, its last."""
    if event.startswith(b"data:"):
        return event[5:].strip()
    return event.partition(b"\ndata:")[2].strip()
