"""A sink for a call that was sent to a native route on behalf of a client of another route."""

from collections.abc import Awaitable

from app.protocol.codecs.base import TextCodec
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import ApiError
from app.protocol.replies import error_text
from app.relay.call import Headers, Sink


class TranscodingSink:
    def __init__(self, sink: Sink, encoder: TextCodec):
        self._sink = sink
        self._encoder = encoder
        self._decoder = NativeCodec()
        self.has_begun = False

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        if status != 200:
            raise ApiError(status, "the backend refused it", detail=error_text(body))
        self.has_begun = True
        event = self._decoder.decode_reply(body)
        await self._sink.reply(status, headers, self._encoder.encode_reply(event))

    async def begin(self, headers: Headers) -> None:
        self.has_begun = True
        await self._sink.begin([(b"content-type", self._encoder.stream_type.encode())])

    def write(self, frames: bytes) -> Awaitable[None]:
        return self._sink.write(self._transcode(frames))

    async def end(self, frames: bytes) -> None:
        await self._sink.end(self._transcode(frames))

    def _transcode(self, frames: bytes) -> bytes:
        events = (self._decoder.decode(frame) for frame in frames.splitlines() if frame.strip())
        return b"".join(map(self._encoder.encode, events))
