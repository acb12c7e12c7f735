"""Follows a stream as it passes: its text, its counts, and whether it is complete."""

from dataclasses import replace
from itertools import takewhile

from app.protocol.codecs.base import Codec, Event
from app.protocol.frames import FrameSplitter
from app.protocol.replies import InvalidReply, ReportedError, Usage

_MAX_KEPT = 250_000
"""Pieces of text, past which an answer is no longer kept."""
_MAX_KEPT_CHARACTERS = 32 * 2**20
_DECODED_AT_ONCE = 8192
"""Bytes, which hold about 64 tokens."""
_MOST_REPEATS = 128


class Transcript:
    """What one streamed answer has said so far.

    Call `flush` before using anything but `finished`: ordinary tokens are only put aside as they
    pass, because decoding many at a time costs far less than decoding each alone.
    """

    def __init__(self, codec: Codec):
        self.codec = codec
        self._token_ending = codec.token_ending
        self._deferred = bytearray()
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
        """Takes a chunk if it is only whole frames that end as tokens do, as nearly all are."""
        ending = self._token_ending
        if not (ending and chunk.endswith(ending)) or b'"model":""' in chunk:
            return False
        is_several = chunk.find(b"\n") < len(chunk) - 2
        if is_several and chunk.count(b"\n") != chunk.count(ending) * ending.count(b"\n"):
            return False
        self._deferred += chunk
        if len(self._deferred) >= _DECODED_AT_ONCE:
            self.flush()
        return True

    def flush(self) -> None:
        if not self._deferred:
            return
        frames, self._deferred = bytes(self._deferred), bytearray()
        try:
            tokens = self.codec.decode_tokens(frames)
        except ValueError:
            self._add_one_by_one(frames)
            return
        thoughts = [thought for _, thought in tokens if thought]
        self.has_thought |= bool(thoughts)
        self._keep(thoughts, self.thoughts)
        self._keep([text for text, _ in tokens if text], self.pieces)
        self.tokens += sum(map(any, tokens))

    def read(self, frame: bytes) -> None:
        self.flush()
        if not self.finished:
            self.add(self.codec.decode(frame))

    def add(self, event: Event) -> None:
        if event.tool_calls or event.is_opaque:
            self.not_resumable_reason = "a tool call, an image or a sound"
        if event.thinking:
            self.has_thought = True
            self._keep([event.thinking], self.thoughts)
        if event.text:
            self._keep([event.text], self.pieces)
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

    def _add_one_by_one(self, frames: bytes) -> None:
        try:
            for frame in FrameSplitter(self.codec.stream_type).feed(frames):
                self.add(self.codec.decode(frame))
        except (InvalidReply, ReportedError):
            self.not_resumable_reason = "a frame that cannot be read"

    def _keep(self, new: list[str], kept: list[str]) -> None:
        self._characters += sum(map(len, new))
        if len(kept) + len(new) <= _MAX_KEPT and self._characters < _MAX_KEPT_CHARACTERS:
            kept += new
        else:
            self.not_resumable_reason = "too much text"
