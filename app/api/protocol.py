"""Adds to uvicorn's protocol the limits that it lacks."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

HEAD_TIMEOUT = 20.0
MAX_HEAD = 2**17


class GuardedProtocol(HttpToolsProtocol):
    """Bounds the time and size of a request's head, and gives the app its connection."""

    on_hang_up: Callable[[], None] | None = None
    """ASGI tells of a hang-up only through `receive`, which would cost each request a task."""
    _deadline: asyncio.TimerHandle | None = None
    _head_size: int | None = None
    _running: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_deadline()
        super().connection_lost(exc)
        if self._running:  # uvicorn tells only the last of several pipelined requests
            self._running.disconnected = True
            self._running.message_event.set()
        if self.on_hang_up:
            self.on_hang_up()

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
        self._head_size = None
        self._end_deadline()
        super().on_headers_complete()

    def join_head_and_body(self) -> None:
        """uvicorn sends them apart, which wakes the client twice for one small reply."""
        if not self.pipeline and self.cycle.scope["method"] != "HEAD":
            self.cycle.transport = cast(asyncio.Transport, _Joining(self.transport))

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _start_deadline(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(HEAD_TIMEOUT, self.transport.close)

    def _end_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


class _Joining:
    __slots__ = ("_head", "_writelines", "close")

    def __init__(self, transport: asyncio.Transport):
        self._head: bytes | None = None
        self._writelines = transport.writelines
        self.close = transport.close

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._writelines((self._head, data))
            self._head = b""
