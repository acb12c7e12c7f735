"""The link of the chain that keeps a silent stream alive, for proxies that would give up on it."""

import asyncio
from collections.abc import Awaitable
from time import monotonic

from app.errors import ApiError
from app.ollama.replies import error_text
from app.ollama.requests import Request
from app.relay.call import Call, Handler, Headers, Sink
from app.settings import SettingsRef


class Heartbeats:
    def __init__(self, inner: Handler, settings: SettingsRef):
        self._inner = inner
        self._settings = settings

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        interval, request = self._settings.current.timeouts.heartbeat, call.request
        if interval is None or not request.route.answers_in_tokens:
            return self._inner.run(call, sink)
        if not request.json().get("stream", request.route.codec.streams_by_default):
            return self._inner.run(call, sink)
        return self._keep_alive(call, sink, interval)

    async def _keep_alive(self, call: Call, sink: Sink, interval: float) -> None:
        stream = _KeptAlive(sink, call.request)
        beating = asyncio.create_task(stream.keep_beating(interval))
        try:
            await self._inner.run(call, stream)
        finally:
            beating.cancel()


class _KeptAlive:
    def __init__(self, sink: Sink, request: Request):
        self._sink = sink
        self._model = str(request.json().get("model", ""))
        self._codec = request.route.codec
        self._has_begun = self._is_ending = False
        self._written_at = monotonic()

    async def keep_beating(self, interval: float) -> None:
        await asyncio.sleep(interval)
        while not self._is_ending:
            if monotonic() >= self._written_at + interval:
                await self.begin([(b"content-type", self._codec.stream_type.encode())])
                await self.write(self._codec.heartbeat(self._model))
            await asyncio.sleep(self._written_at + interval - monotonic())

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self._is_ending = True
        if not self._has_begun:
            await self._sink.reply(status, headers, body)
        elif status == 200:  # a load, which is answered whole even if a stream was asked for
            await self._sink.end(body.rstrip() + b"\n")
        else:
            raise ApiError(status, "the backend refused it", detail=error_text(body))

    async def begin(self, headers: Headers) -> None:
        if not self._has_begun:
            self._has_begun = True
            await self._sink.begin(headers)

    def write(self, frames: bytes) -> Awaitable[None]:
        self._written_at = monotonic()
        return self._sink.write(frames)

    async def end(self, frames: bytes) -> None:
        self._is_ending = True
        await self._sink.end(frames)
