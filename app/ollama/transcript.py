"""Follows a stream as it passes: its text, its counts, and whether it is complete."""

from dataclasses import replace
from itertools import takewhile

from app.ollama.codecs.base import Codec, Event
from app.ollama.replies import InvalidReply, ReportedError, Usage

_MAX_KEPT = 250_000
"""Pieces of text, past which an answer is no longer kept."""
_MAX_KEPT_CHARACTERS = 32 * 2**20
_ORDINARY_SIZE = 1024
_DECODED_AT_ONCE = 64
_MOST_REPEATS = 128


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
        self.thoughts: list[str] = []
        self.has_thought = False
        """In any run of the request. `thoughts` and the counts are those of the latest."""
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
        if event.tool_calls or event.is_opaque:
            self.not_resumable_reason = "a tool call, an image or a sound"
        if event.thinking:
            self.has_thought = True
            self._keep(event.thinking, self.thoughts)
        if event.text:
            self._keep(event.text, self.pieces)
        if event.text or event.thinking or event.tool_calls or event.is_opaque:
            self.tokens += 1
        if event.finish_reason:
            self.not_resumable_reason = "its finish reason already"
        if usage := event.usage:  # Anthropic's last counts may leave out the prompt
            usage.prompt_tokens = usage.prompt_tokens or self.usage.prompt_tokens
            self.usage = usage
        self.finished = event.is_last

    def start_again(self) -> None:
        self.thoughts, self.tokens, self.usage = [], 0, Usage()

    def usage_so_far(self) -> Usage:
        """Counts come only at the end, and in an OpenAI stream only if the client asked."""
        if self.usage.answer_tokens:
            return self.usage
        return replace(self.usage, answer_tokens=self.tokens)

    def repeats(self) -> int:
        """How many times in a row its last token came, up to the most that matters."""
        tail = [piece.strip() for piece in (self.pieces or self.thoughts)[-_MOST_REPEATS:]]
        return len([*takewhile(lambda piece: piece == tail[-1], reversed(tail))])

    def _keep(self, piece: str, pieces: list[str]) -> None:
        self._characters += len(piece)
        if len(pieces) < _MAX_KEPT and self._characters < _MAX_KEPT_CHARACTERS:
            pieces.append(piece)
        else:
            self.not_resumable_reason = "too much text"
