"""Keeps enough requests waiting that no slot is idle, and sits out refusals that will pass."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from app.features.batch.fleets import Fleet, FleetResponse
from app.features.batch.table import BatchError
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.routes import Route

OUTAGE_TIMEOUT = 30.0
_LEAST_WINDOW = 128
"""Enough of a backlog for `fastest` to see that another copy of the model would pay."""
_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_OVERLOADED = (ErrorCode.QUEUE_FULL, ErrorCode.QUEUE_TIMEOUT, ErrorCode.BUFFERS_FULL)


class Sender:
    def __init__(self, fleet: Fleet, on_waiting: Callable[[str], None] | None = None):
        """With `on_waiting`, it outlasts any outage, and calls that when one begins."""
        self._fleet = fleet
        self._on_waiting = on_waiting
        self._has_answered = False
        self.window = _LEAST_WINDOW
        self._ceiling: int | None = None
        """Set once the client's limits, or the queue's, have been met."""
        self._sending = 0
        self._room = asyncio.Condition()
        self._out_since: float | None = None

    async def send(self, route: Route, body: bytes) -> FleetResponse:
        """Raises ApiError if this request fails, and BatchError if they all would."""
        while True:
            async with self._room:
                await self._room.wait_for(lambda: self._sending < (self._ceiling or self.window))
                self._sending += 1
            try:
                reply = await self._fleet.request(route, body)
                self._out_since, self._has_answered = None, True
                return reply
            except ApiError as error:
                self._judge(error)
            finally:
                self._sending -= 1
                async with self._room:
                    self._room.notify(2)
            out_for = monotonic() - self._out_since if self._out_since else 0
            await asyncio.sleep(min(max(_PAUSE, out_for / 10), _LONGEST_PAUSE))

    async def keep_adjusting(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE)
            with suppress(ApiError):
                self.window = max(_LEAST_WINDOW, 3 * await self._fleet.in_flight())
            if self._ceiling:
                self._ceiling = min(self._ceiling + 1 + self._ceiling // 4, self.window)

    def _judge(self, error: ApiError) -> None:
        """Returns if the request should be sent again."""
        # A Corral that has restarted may not know the models of a machine that is off.
        is_out = error.status == 503 or (error.status == 404 and self._has_answered)
        if self._on_waiting and is_out and error.code not in _OVERLOADED:
            if not self._out_since:
                self._out_since = monotonic()
                self._on_waiting(f"waiting, since {error}")
            return
        if error.status in (401, 403, 404) or error.code == ErrorCode.QUOTA_SPENT:
            raise BatchError(str(error))
        if error.status == 429 or error.code in _OVERLOADED:
            self._ceiling = max(self._sending - 1, 1)
        elif error.status == 503:
            self._out_since = self._out_since or monotonic()
            if monotonic() - self._out_since > OUTAGE_TIMEOUT:
                raise BatchError(str(error))
        else:
            raise error
