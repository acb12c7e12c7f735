"""One bound on all the bodies held in memory."""

from typing import Self

from app.protocol.errors import ApiError, ErrorCode
from app.settings import SettingsRef

UNCOUNTED = 2**16
"""A reply may use this much beyond the bound, so that a full queue cannot fail it."""
_SHARE_FOR_REQUESTS = 0.5
"""The rest is kept for replies, which have already cost a backend its time."""


class Buffers:
    def __init__(self, settings: SettingsRef):
        self._settings = settings
        self.used = 0
        self.used_by_requests = 0

    @property
    def limit(self) -> int:
        return self._settings.current.limits.max_buffered

    def reserve(self, is_request: bool = False) -> "Reservation":
        return Reservation(self, is_request)


class Reservation:
    """A share of the bound, given back at the end of its `with` block."""

    __slots__ = ("_buffers", "_is_request", "_size")

    def __init__(self, buffers: Buffers, is_request: bool):
        self._buffers = buffers
        self._is_request = is_request
        self._size = 0

    def grow_to(self, size: int) -> None:
        if size <= self._size:
            return
        buffers = self._buffers
        others = buffers.used_by_requests - self._size  # the last to fit may pass the share
        is_crowding = self._is_request and others > buffers.limit * _SHARE_FOR_REQUESTS
        if is_crowding or buffers.used + size - self._size > buffers.limit:
            message = "Corral is holding too much data (limits.max_buffered); try again"
            raise ApiError(503, message, code=ErrorCode.BUFFERS_FULL)
        self.resize(size)

    def resize(self, size: int) -> None:
        """Never refuses. For a copy that accepted work needs, which then keeps new work out."""
        self._buffers.used += size - self._size
        if self._is_request:
            self._buffers.used_by_requests += size - self._size
        self._size = size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._size:
            self.resize(0)
