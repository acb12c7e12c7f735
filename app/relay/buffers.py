"""One bound on all the bodies held in memory."""

from typing import Self

from app.errors import ApiError, ErrorCode
from app.settings import SettingsRef

UNCOUNTED = 2**16
"""A reply may use this much beyond the bound, so that a full queue cannot fail it."""


class Buffers:
    def __init__(self, settings: SettingsRef):
        self._settings = settings
        self.used = 0

    def reserve(self) -> "Reservation":
        return Reservation(self)

    def take(self, size: int) -> None:
        if self.used + size > self._settings.current.limits.max_buffered:
            message = "Corral is holding too much data (limits.max_buffered); try again"
            raise ApiError(503, message, code=ErrorCode.BUFFERS_FULL)
        self.used += size


class Reservation:
    """A share of the bound, given back at the end of its `with` block."""

    __slots__ = ("_buffers", "_size")

    def __init__(self, buffers: Buffers):
        self._buffers = buffers
        self._size = 0

    def grow_to(self, size: int) -> None:
        if size > self._size:
            self._buffers.take(size - self._size)
            self._size = size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._buffers.used -= self._size
