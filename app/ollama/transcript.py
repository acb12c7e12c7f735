"""Follows a stream as it passes: its text, its counts, and whether it is complete."""

from dataclasses import replace

from app.ollama.codecs.base import Codec, Event
from app.ollama.replies import InvalidReply, ReportedError, Usage

_MAX_KEPT = 250_000
"""Pieces of text, past which an answer is no longer kept."""
_MAX_KEPT_CHARACTERS = 32 * 2**20
_ORDINARY_SIZE = 1024
_DECODED_AT_ONCE = 64


class Transcript:
    """What one streamed answer has said so far.

    Call `flush` before using anything but `finished`: ordinary tokens are only put aside as they
    pass, because decoding many at a time costs far less than decoding each alone.
    """

    def __init__(self, codec: Codec):
        self.codec = codec
        self._token_endings = codec.token_endings
        self._deferred: list[bytes] = []
        self._characters = 0
        self.pieces: list[str] = []
        self.tokens = 0
        """Frames with content. One frame can hold several tokens, so this may fall short."""
        self.not_resumable_reason = ""
        """What it contains, if anything, that `pieces` cannot carry to another backend."""
        self.finished = False
        self.usage = Usage()

    def defer(self, chunk: bytes) -> bool:
        """Takes a chunk if it is exactly one ordinary token, as nearly all are."""
        if not (
            chunk.endswith(self._token_endings)
            and len(chunk) < _ORDINARY_SIZE
            and chunk.find(b"\n") >= len(chunk) - 2
            and b'"model":""' not in chunk
        ):
            return False
        self._deferred.append(chunk)
        if len(self._deferred) >= _DECODED_AT_ONCE:
            self.flush()
        return True

    def flush(self) -> None:
        deferred, self._deferred = self._deferred, []
        try:
            for frame in deferred:
                self.add(self.codec.decode(frame))
        except (InvalidReply, ReportedError):
            self.not_resumable_reason = "a frame that cannot be read"

    def read(self, frame: bytes) -> None:
        if self._deferred:
            self.flush()
        if not self.finished:
            self.add(self.codec.decode(frame))

    def add(self, event: Event) -> None:
        if event.thinking or event.tool_calls or event.is_opaque:
            self.not_resumable_reason = "thinking, a tool call or an image"
            self.tokens += not event.text
        if event.text:
            self.tokens += 1
            self._characters += len(event.text)
            if len(self.pieces) < _MAX_KEPT and self._characters < _MAX_KEPT_CHARACTERS:
                self.pieces.append(event.text)
            else:
                self.not_resumable_reason = "too much text"
        if event.finish_reason:
            self.not_resumable_reason = "its finish reason already"
        self.usage = event.usage or self.usage
        self.finished = event.is_last

    def usage_so_far(self) -> Usage:
        """Counts come only at the end, and in an OpenAI stream only if the client asked."""
        if self.usage.answer_tokens:
            return self.usage
        return replace(self.usage, answer_tokens=self.tokens)
