"""A sink that gathers the answer as it passes, and has it stored before its end goes out."""

from collections.abc import Awaitable, Callable

from app.protocol.codecs.base import ChatCodec, Event, Message
from app.protocol.codecs.native import native_message
from app.protocol.errors import REPEATED_ITSELF, ApiError
from app.protocol.frames import FrameSplitter
from app.relay.call import Headers, Sink


class Recorder:
    def __init__(self, sink: Sink, codec: ChatCodec, store: Callable[[Message], Awaitable[None]]):
        self._sink = sink
        self._codec = codec
        self._store = store
        self._splitter = FrameSplitter(codec.stream_type)
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._tool_calls: list[object] = []
        self._is_finished = self._lacks_a_call = False
        self._held = b""

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        if status == 200:
            self._add(self._codec.decode_reply(body))
            if not self._is_finished:
                raise ApiError(502, REPEATED_ITSELF)
            await self._store(self._message())
        await self._sink.reply(status, headers, body)

    async def begin(self, headers: Headers) -> None:
        await self._sink.begin(headers)

    async def write(self, frames: bytes) -> None:
        self._read(frames)
        if self._is_finished:  # OpenAI's finish reason comes before its final frame
            self._held += frames
        else:
            await self._sink.write(frames)

    async def end(self, frames: bytes) -> None:
        self._read(frames)
        await self._store(self._message())
        await self._sink.end(self._held + frames)

    def _read(self, frames: bytes) -> None:
        for frame in self._splitter.feed(frames):
            self._add(self._codec.decode(frame))

    def _add(self, event: Event) -> None:
        self._text.append(event.text)
        self._thinking.append(event.thinking)
        self._tool_calls += event.tool_calls
        if event.finish_reason:
            self._is_finished = True
            self._lacks_a_call |= event.is_opaque and event.finish_reason != "length"

    def _message(self) -> Message:
        if self._lacks_a_call:
            raise ApiError(502, "the turn was not stored: a tool call's arguments are not JSON")
        answer = Event("".join(self._text), "".join(self._thinking), self._tool_calls)
        return self._codec.from_native(native_message(answer))
