"""Lets the scheduler stop an attempt, or race it against a copy on another backend."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from app.errors import ApiError
from app.ollama.continuation import is_sure_to_continue
from app.ollama.requests import Request
from app.relay.attempt import Attempt
from app.relay.delivery import Delivery
from app.relay.outcomes import Displaced, Failure, Overtaken
from app.relay.waiting import Confirm
from app.scheduling.state import Lease


class AttemptHolder:
    __slots__ = ("_may_resume", "_start_copy", "attempt", "copy", "delivery", "request")

    def __init__(
        self,
        attempt: Attempt,
        request: Request,
        delivery: Delivery,
        may_resume: bool,
        start_copy: "Callable[[AttemptHolder, Lease], Copy]",
    ):
        self.attempt = attempt
        self.request = request
        self.delivery = delivery
        self._may_resume = may_resume
        self._start_copy = start_copy
        self.copy: Copy | None = None

    def can_stop(self) -> bool:
        progress = self.attempt.progress
        if not self.delivery.has_begun:
            return True
        # Frames that are being written are in the transcript, but not yet the client's.
        if not self._may_resume or progress.is_writing:
            return False
        can_render = progress.lease.backend.server.can_render
        return can_render and is_sure_to_continue(self.request, self.delivery.transcript)

    def give_way(self, is_too_slow: bool = False) -> None:
        self.attempt.progress.scope.interrupt(Displaced(is_too_slow))

    def race(self, copy: Lease) -> None:
        self.copy = self._start_copy(self, copy)


class Copy:
    """A second attempt at a request that is not streamed. If it fails, the first goes on."""

    def __init__(
        self,
        original: AttemptHolder,
        attempt: Attempt,
        confirm: Confirm | None,
        on_end: Callable[[], None],
    ):
        self._original = original
        self._attempt = attempt
        self._on_end: Callable[[], None] | None = on_end
        self._task = asyncio.create_task(self._run(confirm))
        self._task.add_done_callback(self._end)  # a task that is cancelled early never starts

    def can_stop(self) -> bool:
        return True

    def give_way(self, is_too_slow: bool = False) -> None:
        self._task.cancel()

    def race(self, copy: Lease) -> None:
        raise AssertionError("a copy is never copied")

    async def _run(self, confirm: Confirm | None) -> None:
        attempt, original, lease = self._attempt, self._original, self._attempt.progress.lease
        with suppress(Failure, ApiError):
            if confirm is None or await confirm(lease):
                reply = await attempt.run(original.request)
                self._end()
                if attempt.usage and not attempt.has_streamed and not original.delivery.has_begun:
                    first = Overtaken(reply, lease, attempt.usage)
                    original.attempt.progress.scope.interrupt(first)

    def _end(self, _: object = None) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end()
