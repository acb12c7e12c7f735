"""Stops a block of code from outside, with a reason."""

import asyncio
from typing import Self


class CancelScope:
    """Like `asyncio.timeout`, but ended by a call, and raising the caller's choice of error."""

    __slots__ = ("_reason", "_task")

    def __init__(self) -> None:
        self._task: asyncio.Task[object] | None = None
        self._reason: Exception | None = None

    def interrupt(self, reason: Exception) -> None:
        """Only the first reason counts: a second cancellation could cut the clean-up short."""
        if not self._reason:
            self._reason = reason
            if self._task:
                self._task.cancel()

    def __enter__(self) -> Self:
        if self._reason:
            raise self._reason
        self._task = asyncio.current_task()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        # If an outer block was interrupted too, its cancellation must go on outwards.
        if task and self._reason and not task.uncancel() and kind is asyncio.CancelledError:
            raise self._reason from None
