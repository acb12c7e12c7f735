"""Adds to uvicorn's protocol the limits that it lacks.

It overrides only asyncio's and httptools' callbacks, but reads attributes that uvicorn does not
document. That is why pyproject.toml allows only the minor version that is tested.
"""

import asyncio
from collections.abc import Awaitable, Callable

import httptools
from starlette.types import Message, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

HEAD_TIMEOUT = 20.0
MAX_HEAD = 2**17


class _Parser(httptools.HttpRequestParser):
    """httptools skips the body after an offer to upgrade, so the head is fed again without it."""

    head_to_repeat = b""

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        while True:
            try:
                return super().feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                if not self.head_to_repeat:
                    raise
                data, self.head_to_repeat = self.head_to_repeat + data[offer.args[0] :], b""


class GuardedProtocol(HttpToolsProtocol):
    """Bounds the time and size of a request's head, and gives the app its connection."""

    parser: _Parser
    _on_hang_up: Callable[[], None] | None = None
    _deadline: asyncio.TimerHandle | None = None
    _head_size: int | None = None
    _earlier: tuple[RequestResponseCycle, ...] = ()
    """Unanswered requests that a pipelined one has followed."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = _Parser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
        self.app_state = {"connection": self}
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_deadline()
        super().connection_lost(exc)
        for cycle in self._earlier:  # uvicorn tells only the last of them
            cycle.disconnected = True
            cycle.message_event.set()
        if self._on_hang_up:
            self._on_hang_up()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_size is not None:
            self._head_size += len(data)
            if self._head_size > MAX_HEAD and not self.transport.is_closing():
                self.send_400_response("The request's headers are too large.")
        # Also true while the rest of a refused upload is being discarded.
        if self.cycle is None or self.cycle.response_complete:
            self._start_deadline()

    def on_message_begin(self) -> None:
        self._head_size = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and (method := self.parser.get_method()) != b"CONNECT":
            start = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
            lines = (b"%s: %s" % pair for pair in self.headers if pair[0] != b"upgrade")
            self.parser.head_to_repeat = b"\r\n".join([start, *lines, b"", b""])
            return
        self._head_size = None
        self._end_deadline()
        if self.cycle and not self.cycle.response_complete:
            self._earlier = (*(c for c in self._earlier if not c.response_complete), self.cycle)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.head_to_repeat:
            super().on_message_complete()

    def without_chunks(self, send: Send) -> Send:
        """HTTP/1.0 has none: a body ends when the connection closes. uvicorn chunks it anyway."""
        cycle = self.cycle
        cycle.chunked_encoding = False

        def send_plain(message: Message) -> Awaitable[None]:
            cycle.expected_content_length = len(message.get("body", b""))
            return send(message)

        return send_plain

    def watch_for_hang_up(self, callback: Callable[[], None]) -> None:
        """ASGI tells of a hang-up only through `receive`, which would cost each request a task."""
        self._on_hang_up = callback
        self.flow.resume_reading()  # a paused socket would hide it

    def stop_watching(self, callback: Callable[[], None]) -> None:
        if self._on_hang_up == callback:  # a pipelined request may have taken over
            self._on_hang_up = None

    def _start_deadline(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(HEAD_TIMEOUT, self.transport.close)

    def _end_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
