"""A sink for a call that was sent to `/api/chat` on behalf of a client of another route."""

from collections.abc import Awaitable

from app.errors import ApiError
from app.ollama.replies import error_text, read_line
from app.ollama.voices import Encoder
from app.relay.call import Headers, Sink


class TranscodingSink:
    def __init__(self, sink: Sink, encoder: Encoder):
        self._sink = sink
        self._encoder = encoder
        self.has_begun = False

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        if status != 200:
            raise ApiError(status, "the backend refused it", detail=error_text(body))
        self.has_begun = True
        await self._sink.reply(status, headers, self._encoder.whole(read_line(body)))

    async def begin(self, headers: Headers) -> None:
        self.has_begun = True
        await self._sink.begin([(b"content-type", self._encoder.content_type.encode())])

    def write(self, frames: bytes) -> Awaitable[None]:
        return self._sink.write(self._say(frames))

    async def end(self, frames: bytes) -> None:
        await self._sink.end(self._say(frames))

    def _say(self, frames: bytes) -> bytes:
        lines = (read_line(frame) for frame in frames.splitlines() if frame.strip())
        return b"".join(frame for line in lines for frame in self._encoder.frames(line))
