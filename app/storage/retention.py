"""Keeps a clock that is wrong from making everything look old enough to delete."""

import time
from collections.abc import Awaitable, Callable

_WEEK = 7 * 86400

NewestBefore = Callable[[float], Awaitable[float | None]]
"""When the newest record before a time was made. Both are in seconds since 1970."""


class RetentionClock:
    """The time by which the age of one store's records is judged.

    Over a week with no record looks the same as a clock that has jumped ahead. So ages count from
    the last record before such a gap, until Corral has been running or in use for a week since.
    """

    def __init__(self, newest_before: NewestBefore):
        self._newest_before = newest_before
        self._steady_since = time.monotonic()
        self._offset = time.time() - self._steady_since

    async def now(self, max_age: float) -> float:
        now, uptime = time.time(), time.monotonic()
        if abs(now - uptime - self._offset) > _WEEK:
            self._steady_since = uptime
        self._offset = now - uptime
        doubted_for = min(max_age or _WEEK, _WEEK)
        if uptime - self._steady_since > doubted_for:
            return now
        newest = await self._newest_before(now - doubted_for)
        return newest if newest and now - doubted_for - newest > _WEEK else now
