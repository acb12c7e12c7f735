"""Makes long JSON reports without holding up the streams."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import islice

from fastapi import Response

from app.protocol.errors import ApiError
from app.protocol.wire import encode

_ROWS_AT_ONCE = 2000
_MOST_WAITING = 32


class ReportQueue:
    """One report at a time, so that their memory does not add up."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._waiting = 0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._waiting > _MOST_WAITING:
            raise ApiError(503, f"{_MOST_WAITING} reports are waiting already; try again")
        self._waiting += 1
        try:
            async with self._lock:
                yield
        finally:
            self._waiting -= 1


async def json_report(name: str, rows: Iterator[object]) -> Response:
    """In short jobs: a thread that ran on and on would win the interpreter from the event loop."""

    def encode_some() -> bytes:
        return encode([*islice(rows, _ROWS_AT_ONCE)])[1:-1]

    parts = []
    while part := await asyncio.to_thread(encode_some):
        parts.append(part)
    body = b'{"%s":[%s]}' % (name.encode(), b",".join(parts))
    return Response(body, media_type="application/json")
