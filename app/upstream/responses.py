"""A server's reply, as the relay reads it."""

from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from types import TracebackType
from typing import Self

from app.protocol.codecs.base import Event, TextCodec
from app.protocol.codecs.native import NativeCodec
from app.protocol.frames import MAX_FRAME, NDJSON, FrameSplitter
from app.protocol.replies import InvalidReply
from app.protocol.translation.replies import StreamTranslator, joined
from app.upstream.errors import UpstreamError

MAX_REPLY = 256 * 2**20
_MAX_EVENTS = 1_000_000


class Response:
    """Use it in a `with` block, which closes it and turns transport errors into UpstreamError."""

    status: int
    headers: Sequence[tuple[bytes, bytes]]
    content_type: str
    read: Callable[[], Awaitable[bytes]]
    """Whatever has arrived, or no bytes at the end. Bound directly: it runs for each token."""

    async def read_up_to(self, limit: int) -> bytes:
        body = bytearray()
        while chunk := await self.read():
            body += chunk
            if len(body) > limit:
                raise UpstreamError(f"sent a reply of over {limit:,} bytes")
        return bytes(body)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        pass


class JsonResponse(Response):
    """One that a driver has made itself."""

    def __init__(self, body: bytes, status: int = 200):
        self.status, self.content_type, self.read = status, "application/json", self._take
        self.headers = [(b"content-type", b"application/json; charset=utf-8")]
        self._body = body

    async def _take(self) -> bytes:
        body, self._body = self._body, b""
        return body


class TranslatedStream(Response):
    """An OpenAI stream that reads as Ollama's own."""

    def __init__(self, source: Response, translator: StreamTranslator, codec: NativeCodec):
        self.status, self.content_type, self.read = 200, NDJSON, self._next_frames
        self.headers = [(b"content-type", NDJSON.encode())]
        self._source = source
        self._translator = translator
        self._codec = codec

    async def whole(self) -> JsonResponse:
        events: list[Event] = []
        with self:
            while not (events and events[-1].is_last):
                if not (more := await self._next_events()) or len(events) > _MAX_EVENTS:
                    raise UpstreamError("ended the stream before its final frame")
                events += more
        return JsonResponse(self._codec.encode_reply(joined(events)))

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._source.__exit__(kind, error, traceback)

    async def _next_frames(self) -> bytes:
        return b"".join(map(self._codec.encode, await self._next_events()))

    async def _next_events(self) -> list[Event]:
        while True:
            chunk = await self._source.read()
            if (events := self._translator.events(chunk, monotonic())) or not chunk:
                return events


class TranscodedStream(Response):
    """One of Ollama's own streams that reads as another dialect's."""

    def __init__(self, source: Response, encoder: TextCodec):
        self.status, self.content_type, self.read = 200, encoder.stream_type, self._next_frames
        self.headers = [(b"content-type", encoder.stream_type.encode())]
        self._source = source
        self._encoder = encoder
        self._decoder = NativeCodec()
        self._splitter = FrameSplitter(NDJSON)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._source.__exit__(kind, error, traceback)

    async def _next_frames(self) -> bytes:
        while chunk := await self._source.read():
            events = map(self._decoder.decode, self._splitter.feed(chunk))
            if frames := b"".join(map(self._encoder.encode, events)):
                return frames
            if len(self._splitter.unfinished) > MAX_FRAME:
                raise InvalidReply
        return b""
