"""The link of the chain that keeps a silent stream alive, for proxies that would give up on it."""

import asyncio
from collections.abc import Awaitable
from time import monotonic

from app.protocol.errors import ApiError
from app.protocol.replies import error_object, error_text
from app.relay.call import Call, Headers, Link, Sink
from app.settings import SettingsRef


class Heartbeats(Link):
    def __init__(self, settings: SettingsRef):
        self._settings = settings

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        interval, request = self._settings.current.timeouts.heartbeat, call.request
        if interval is None or not request.route.answers_in_tokens:
            return self.next.run(call, sink)
        if not request.json().get("stream", request.route.codec.streams_by_default):
            return self.next.run(call, sink)
        return self._keep_alive(call, sink, interval)

    async def _keep_alive(self, call: Call, sink: Sink, interval: float) -> None:
        stream = _KeptAlive(sink, call)
        beating = asyncio.create_task(stream.keep_beating(interval))
        try:
            await self.next.run(call, stream)
        finally:
            beating.cancel()


class _KeptAlive:
    def __init__(self, sink: Sink, call: Call):
        self._sink = sink
        self._trace = call.trace
        self._model = str(call.request.json().get("model", ""))
        self._codec = call.request.route.codec
        self._announced: tuple[str, ...] = ()
        self._has_begun = self._is_ending = False
        self._written_at = monotonic()

    async def keep_beating(self, interval: float) -> None:
        await asyncio.sleep(interval)
        while not self._is_ending:
            if monotonic() >= self._written_at + interval:
                if not self._has_begun:
                    await self.begin([(b"content-type", self._codec.stream_type.encode())])
                await self.write(self._codec.heartbeat(self._model))
            await asyncio.sleep(self._written_at + interval - monotonic())

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self._is_ending = True
        if not self._has_begun:
            await self._sink.reply(status, headers, body)
        elif status == 200:  # a load, which is answered whole even if a stream was asked for
            await self._announce()
            await self._sink.end(body.rstrip() + b"\n")
        else:
            detail, whole = error_text(body), error_object(body)
            raise ApiError(status, "the backend refused it", detail=detail, backend_error=whole)

    async def begin(self, headers: Headers) -> None:
        if self._has_begun:
            await self._announce()
        else:
            self._has_begun, self._announced = True, self._trace.degradations
            await self._sink.begin(headers)

    def write(self, frames: bytes) -> Awaitable[None]:
        self._written_at = monotonic()
        return self._sink.write(frames)

    async def end(self, frames: bytes) -> None:
        self._is_ending = True
        await self._sink.end(frames)

    async def _announce(self) -> None:
        """The headers have gone, so the stream must say what X-Corral-Degraded would have."""
        if (ways := self._trace.degradations) not in ((), self._announced):
            await self.write(self._codec.heartbeat(self._model, ", ".join(ways)))
