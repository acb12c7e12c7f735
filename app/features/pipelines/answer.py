"""Gives the client a pipeline's answer, under the pipeline's name and in the client's dialect."""

from datetime import UTC, datetime

from app.features.transcoding import TranscodingSink
from app.protocol.chats import Chat
from app.protocol.wire import encode
from app.relay.call import JSON, Call, Headers, Sink
from app.telemetry.trace import Trace


class Answer(TranscodingSink):
    def __init__(self, call: Call, chat: Chat, sink: Sink):
        self._now = datetime.now(UTC)
        self._streams = chat.streams
        self._trace = call.trace
        self.source: Trace | None = None
        """The trace of the step that is streaming into it."""
        encoder = chat.codec().answering(chat.fields, call.request.model, call.trace.context.id)
        super().__init__(sink, encoder)

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self._credit_source()
        self._charge_source()
        await super().reply(status, headers, body)

    async def begin(self, headers: Headers) -> None:
        self._credit_source()
        await super().begin(headers)

    async def end(self, frames: bytes) -> None:
        self._charge_source()
        await super().end(frames)

    async def say(self, text: str) -> None:
        """For an answer that no model streams."""
        self.source, text = None, text.encode(errors="replace").decode()
        if not self._streams:
            await self.reply(200, [JSON], self._line(text, done=True, done_reason="stop"))
            return
        await self.begin([])
        await self.end(self._line(text, done=False) + self._line("", done=True, done_reason="stop"))

    async def acknowledge(self, reason: str) -> None:
        """A pipeline has nothing of its own to load or unload."""
        await self.reply(200, [JSON], self._line("", done=True, done_reason=reason))

    def _credit_source(self) -> None:
        self._trace.answer_began()
        if self.source:
            self._trace.routed(self.source.backend, "last-step")
            self._trace.degraded(*self.source.degradations)

    def _charge_source(self) -> None:
        if self.source:
            self.source.work_ended()

    def _line(self, text: str, **fields: object) -> bytes:
        message = {"role": "assistant", "content": text}
        return encode({"created_at": self._now.isoformat(), "message": message, **fields}) + b"\n"
