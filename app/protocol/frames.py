"""Cuts a byte stream into whole NDJSON lines or server-sent events."""

import re

NDJSON = "application/x-ndjson"
EVENT_STREAM = "text/event-stream"

MAX_FRAME = 16 * 2**20
_FRAME_END = {NDJSON: re.compile(rb"\n"), EVENT_STREAM: re.compile(rb"\n\r?\n")}
STREAM_TYPES = frozenset(_FRAME_END)


class FrameSplitter:
    def __init__(self, content_type: str):
        self._find_end = _FRAME_END[content_type].search
        self._terminator = b"\n" if content_type == NDJSON else b"\n\n"
        self.unfinished = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The frames that this chunk completes, each with its terminator."""
        buffer = self.unfinished
        position = max(len(buffer) - 2, 0)  # a terminator may straddle two chunks
        buffer += chunk
        frames, start = [], 0
        while end := self._find_end(buffer, position):
            frames.append(bytes(buffer[start : end.end()]))
            start = position = end.end()
        del buffer[:start]
        return frames

    def finish(self) -> list[bytes]:
        """At a clean end, the last frame may lack its terminator. Another may have to follow it."""
        rest, self.unfinished = bytes(self.unfinished), bytearray()
        return [rest + self._terminator] if rest.strip() else []
