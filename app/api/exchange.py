"""One request and its reply, over plain ASGI. It is the relay's sink."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable
from os import urandom
from time import monotonic

from starlette.types import Message, Receive, Scope, Send

from app.access.callers import identify
from app.ollama.dialects import Dialect, encode
from app.ollama.errors import ApiError
from app.relay.buffers import Claim
from app.relay.call import ClientGone, Headers
from app.relay.interrupt import Interruptible
from app.settings import Settings
from app.telemetry.record import Outcome, Record

JSON = (b"content-type", b"application/json; charset=utf-8")
TEXT = (b"content-type", b"text/plain; charset=utf-8")
UPLOAD_GRACE = 10.0
_SLOWEST_UPLOAD = 8192
"""Bytes a second, on average, after the grace."""

_is_usable_id = re.compile(r"[\w.:-]{1,128}", re.ASCII).fullmatch


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings):
        self.scope = scope
        self.receive = receive
        self._send = send
        self.settings = settings
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: str = scope["query_string"].decode(errors="ignore")
        self.headers = _read_headers(scope["headers"])
        peer = scope["client"][0] if scope.get("client") else "unknown"
        self.caller = identify(peer, self.headers, settings)

        offered_id = self.headers.get("x-request-id", "")
        request_id = offered_id if _is_usable_id(offered_id) else urandom(8).hex()
        self.record = Record(request_id, monotonic(), self.method, self.path, self.caller.address)
        self.record.client = self.caller.name or self.record.client
        self.dialect = Dialect.NATIVE
        self.extra_headers: Headers = [(b"x-request-id", request_id.encode())]
        self.work = Interruptible()
        self._is_complete = False
        self._hang_up_watch: asyncio.Task[None] | None = None

    async def read_body(self, claim: Claim) -> bytes:
        max_body = self.settings.limits.max_body
        too_large = f"the request is larger than {max_body:,} bytes (limits.max_body)"
        if int(self.headers.get("content-length", 0)) > max_body:
            raise ApiError(413, too_large)
        chunks, size = [], 0
        async for chunk in self.stream_body():
            if (size := size + len(chunk)) > max_body:
                raise ApiError(413, too_large)
            claim.grow_to(size)
            chunks.append(chunk)
        return b"".join(chunks)

    async def stream_body(self) -> AsyncIterator[bytes]:
        """Only time spent waiting for the client counts against it."""
        stall = self.settings.timeouts.stall
        patience, has_more = UPLOAD_GRACE, True
        while has_more:
            began = monotonic()
            try:
                async with asyncio.timeout(min(patience, stall)):
                    message = await self.receive()
            except TimeoutError:
                self.extra_headers.append((b"connection", b"close"))
                raise ApiError(408, "the request's body arrived too slowly") from None
            if message["type"] == "http.disconnect":
                raise ClientGone
            chunk, has_more = message["body"], message["more_body"]
            patience += len(chunk) / _SLOWEST_UPLOAD - (monotonic() - began)
            patience = min(patience, 3 * UPLOAD_GRACE)
            yield chunk
        self._hang_up_watch = asyncio.create_task(self._watch_for_hang_up())

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        length = [] if status == 204 else [(b"content-length", b"%d" % len(body))]
        await self._start(status, [*headers, *length])
        await self.end(body)

    async def reply_json(self, value: object, status: int = 200) -> None:
        await self.reply(status, [JSON], encode(value))

    async def begin(self, headers: Headers) -> None:
        await self._start(200, [*headers, (b"x-accel-buffering", b"no")])

    def write(self, frames: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": frames, "more_body": True})

    async def end(self, frames: bytes) -> None:
        await self._send({"type": "http.response.body", "body": frames})
        self._is_complete = True

    async def send(self, message: Message) -> None:
        """For an ASGI app that answers in the exchange's place."""
        if message["type"] == "http.response.start":
            await self._start(message["status"], message["headers"])
        elif message.get("more_body"):
            await self.write(message["body"])
        else:
            await self.end(message["body"])

    async def fail(self, error: ApiError) -> None:
        record = self.record
        if self._is_complete:
            return
        record.error, record.outcome = error.loggable, Outcome.of(error.status)
        if record.status:
            await self.end(self.dialect.error_frame(error, record.id))
            return
        headers = [
            JSON,
            *((name.encode(), value.encode()) for name, value in error.headers.items()),
        ]
        await self.reply(error.status, headers, self.dialect.error_body(error, record.id))

    async def drop(self) -> None:
        """Closing gently would wait for a stalled client to read what is buffered."""
        if self._is_complete:
            return
        self.record.outcome = Outcome.CANCELLED
        self.record.status = self.record.status or 499
        self.close()
        self.scope["state"]["abort"]()
        while (await self.receive())["type"] != "http.disconnect":
            pass

    def close(self) -> None:
        if self._hang_up_watch:
            self._hang_up_watch.cancel()

    async def _start(self, status: int, headers: Headers) -> None:
        record = self.record
        headers = [*headers, *self.extra_headers]
        if record.backend:
            headers.append((b"x-corral-backend", record.backend.encode()))
        if record.is_inference:
            headers.append((b"server-timing", b"queue;dur=%.1f" % (record.queue_seconds * 1000)))
        if record.degraded:
            headers.append((b"x-corral-degraded", record.degraded.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        record.status = status

    async def _watch_for_hang_up(self) -> None:
        # Sending to a client that has gone still succeeds. Only receiving tells.
        await self.receive()
        if not self._is_complete:
            self.work.interrupt(ClientGone())


def _read_headers(raw: list[tuple[bytes, bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name, value = raw_name.decode(), raw_value.decode(errors="ignore")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers
