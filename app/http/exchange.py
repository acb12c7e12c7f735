"""One request and its reply, over plain ASGI. It is the relay's sink."""

import re
from collections.abc import AsyncIterator, Awaitable
from io import BytesIO
from math import inf
from random import getrandbits
from time import monotonic

from starlette.types import Message, Receive, Scope, Send

from app.access.callers import identify
from app.access.keys import Keyring
from app.access.users import Users
from app.http.protocol import GuardedProtocol
from app.protocol.codecs.base import Codec
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import ApiError
from app.protocol.frames import STREAM_TYPES
from app.protocol.wire import encode
from app.relay.buffers import Reservation
from app.relay.call import JSON, ClientGone, Headers
from app.runtime.cancel_scope import CancelScope
from app.settings import Settings
from app.telemetry.results import Outcome, RequestContext, RequestResult
from app.telemetry.trace import Charge, Trace

TEXT = (b"content-type", b"text/plain; charset=utf-8")
UPLOAD_GRACE = 10.0
_SLOWEST_UPLOAD = 8192
"""Bytes a second, on average, after the grace."""

_SLICE = 2**18
_CONVERSATIONS = "/corral/conversations/"
_is_usable_id = re.compile(r"[\w.:-]{1,128}", re.ASCII).fullmatch


class Exchange:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        settings: Settings,
        keyring: Keyring,
        users: Users,
        charge: Charge,
    ):
        self.scope = scope
        self.receive = receive
        self._send = send
        self.settings = settings
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: str = scope["query_string"].decode(errors="ignore")
        self.headers = _read_headers(scope["headers"])
        peer = scope["client"][0] if scope.get("client") else "unknown"
        self.caller = identify(peer, self.headers, settings, keyring)

        offered_id = self.headers.get("x-request-id", "")
        request_id = offered_id if _is_usable_id(offered_id) else f"{getrandbits(64):016x}"
        address, client = self.caller.address, self.caller.name or "anonymous"
        self.refusal: ApiError | None = None
        """Found while the caller was identified, and to be given once the dialect is known."""
        try:
            user = users.name(self.caller.client, self.headers) if self.caller.client else ""
        except ApiError as error:
            user, self.refusal = "", error
        path = _loggable(self.path)
        context = RequestContext(request_id, monotonic(), self.method, path, address, client, user)
        self.trace = Trace(context, charge)
        self._status, self._error = 0, ""
        self._outcome: Outcome | None = None
        self.codec: type[Codec] = NativeCodec
        self.extra_headers: Headers = [(b"x-request-id", request_id.encode())]
        self.work = CancelScope()
        self._has_frames = self._is_complete = False
        self._upload_due = inf
        self._upload_allowance = UPLOAD_GRACE
        self._has_more_body = True
        self._connection: GuardedProtocol = scope["state"]["connection"]

    async def read_body(self, reservation: Reservation) -> bytes:
        max_body = self.settings.limits.max_body
        size = int(self.headers.get("content-length", 0))
        body = BytesIO()  # joining chunks would hold it twice
        while self._has_more_body and size <= max_body:
            body.write(await self._read_chunk())
            size = max(size, body.tell())
            reservation.grow_to(min(body.tell(), max_body))
        if size > max_body:
            raise ApiError(413, f"the request is larger than {max_body:,} bytes (limits.max_body)")
        return body.getvalue()

    async def stream_body(self) -> AsyncIterator[bytes]:
        while self._has_more_body:
            yield await self._read_chunk()

    def end_if_upload_is_slow(self, now: float) -> None:
        if now > self._upload_due:
            self._upload_due = inf
            self.extra_headers.append((b"connection", b"close"))
            self.work.interrupt(ApiError(408, "the request's body arrived too slowly"))

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self.trace.work_ended()
        length = [] if status == 204 else [(b"content-length", b"%d" % len(body))]
        await self._start(status, [*headers, *length])
        last = max(len(body) - 1, 0) // _SLICE * _SLICE
        for start in range(0, last, _SLICE):  # each waits until the client has taken the one before
            await self.write(body[start : start + _SLICE])
        await self.end(body[last:])

    async def reply_json(self, value: object, status: int = 200) -> None:
        await self.reply(status, [JSON], encode(value))

    async def begin(self, headers: Headers) -> None:
        kind = next((value for name, value in headers if name.lower() == b"content-type"), b"")
        self._has_frames = kind.decode("latin-1").startswith(tuple(STREAM_TYPES))
        if self.scope["http_version"] == "1.0":
            self._send = self._connection.without_chunks(self._send)
        await self._start(200, [*headers, (b"x-accel-buffering", b"no")])

    def write(self, frames: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": frames, "more_body": True})

    async def end(self, frames: bytes) -> None:
        self.trace.work_ended()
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

    def note_error(self, message: str) -> None:
        """For the log alone."""
        self._error = message

    async def fail(self, error: ApiError) -> None:
        if self._is_complete:
            return
        request_id = self.trace.context.id
        self._error, self._outcome = error.loggable[:500], Outcome.of(error.status)
        if self._status and not self._has_frames:  # part of a large reply or a sound has gone out
            await self._abort()
            return
        if self._status:
            await self.end(self.codec.error_frame(error, request_id))
            return
        headers = [JSON, *((name.encode(), text.encode()) for name, text in error.headers.items())]
        await self.reply(error.status, headers, encode(self.codec.error(error, request_id)))

    async def drop(self) -> None:
        if self._is_complete:
            return
        self._outcome, self._status = Outcome.CANCELLED, self._status or 499
        await self._abort()

    def close(self) -> RequestResult:
        self._connection.stop_watching(self._hang_up)
        return self.trace.finish(self._status, self._outcome, self._error)

    async def _abort(self) -> None:
        """Closing gently would wait for a stalled client to read what is buffered."""
        self._connection.stop_watching(self._hang_up)
        self._connection.transport.abort()
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def _read_chunk(self) -> bytes:
        """Only time spent waiting for the client counts against it."""
        began = monotonic()
        self._upload_due = began + min(self._upload_allowance, self.settings.timeouts.stall)
        message = await self.receive()
        self._upload_due = inf
        if message["type"] == "http.disconnect":
            raise ClientGone
        chunk: bytes = message["body"]
        self._has_more_body = message["more_body"]
        if self._has_more_body:
            earned = len(chunk) / _SLOWEST_UPLOAD - (monotonic() - began)
            self._upload_allowance = min(self._upload_allowance + earned, 3 * UPLOAD_GRACE)
        else:
            self._connection.watch_for_hang_up(self._hang_up)
        return chunk

    async def _start(self, status: int, headers: Headers) -> None:
        trace = self.trace
        headers = [*headers, *self.extra_headers]
        if trace.backend:
            headers.append((b"x-corral-backend", trace.backend.encode()))
        if trace.is_inference:
            headers.append((b"server-timing", b"queue;dur=%.1f" % (trace.queue_seconds * 1000)))
        if degradations := trace.degradations:
            headers.append((b"x-corral-degraded", ", ".join(degradations).encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._status = status

    def _hang_up(self) -> None:
        if not self._is_complete:
            self.work.interrupt(ClientGone())


def _read_headers(raw: list[tuple[bytes, bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        try:
            name, value = raw_name.decode(), raw_value.decode()
        except UnicodeDecodeError:  # browsers and many libraries send Latin-1
            name, value = raw_name.decode(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _loggable(path: str) -> str:
    """A conversation's ID can be its only secret."""
    return f"{_CONVERSATIONS}*" if path.startswith(_CONVERSATIONS) else path[:200]
