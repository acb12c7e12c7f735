"""Waits in the scheduler's queue for the first of several models to have a slot."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from math import inf
from time import monotonic
from typing import Self

from app.protocol.errors import ApiError, ErrorCode
from app.scheduling.demand import Demand
from app.scheduling.queue.lanes import Ticket
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease
from app.settings import SettingsRef

Confirm = Callable[[Lease], Awaitable[bool]]
"""In a cluster, asks whether a lease is really this replica's to use."""


class LeaseQueue:
    """Applies the queue's limits. They count requests, however many tickets or pieces each has."""

    def __init__(self, scheduler: Scheduler, settings: SettingsRef, confirm: Confirm | None):
        self.scheduler = scheduler
        self.settings = settings
        self.confirm = confirm
        self.waiters: dict[Waiter, None] = {}
        self.counted = 0
        self.waiting_for_lock = 0

    def check_again(self) -> None:
        """Has every waiting call run its `before_waiting`, which may now refuse it."""
        for waiter in self.waiters:
            waiter.wake()

    def refuse_if_full(self) -> None:
        if self.counted + self.waiting_for_lock >= self.settings.current.queue.max_requests:
            message = "the queue is full (queue.max_requests); try again"
            raise ApiError(503, message, code=ErrorCode.QUEUE_FULL)

    def timed_out(self, what: str) -> ApiError:
        message = f"{what} within {self.settings.current.queue.timeout:g}s (queue.timeout)"
        return ApiError(504, message, code=ErrorCode.QUEUE_TIMEOUT)

    @asynccontextmanager
    async def holding(
        self, lock: AbstractAsyncContextManager[object], what: str
    ) -> AsyncIterator[None]:
        """Holds something other than a slot, and waits for it within the queue's limits."""
        async with AsyncExitStack() as stack:
            self.waiting_for_lock += 1
            try:
                async with asyncio.timeout(self.settings.current.queue.timeout):
                    await stack.enter_async_context(lock)
            except TimeoutError:
                raise self.timed_out(what) from None
            finally:
                self.waiting_for_lock -= 1
            yield


class Waiter:
    """One call's wait for a slot. It counts as waiting for the whole of its `with` block."""

    def __init__(self, queue: LeaseQueue, before_waiting: Callable[[], None], is_admitted: bool):
        self._queue = queue
        self._before_waiting = before_waiting
        self._is_admitted = is_admitted
        self._tickets: list[Ticket] = []
        self._lease: Lease | None = None
        self._changed: asyncio.Future[None] | None = None
        self.began = monotonic()
        self.has_waited = False

    def __enter__(self) -> Self:
        self._queue.waiters[self] = None
        return self

    def __exit__(self, *_: object) -> None:
        del self._queue.waiters[self]
        self._queue.counted -= self.has_waited and not self._is_admitted
        self._withdraw()
        if self._lease:  # granted just as the wait was cancelled
            self._queue.scheduler.release(self._lease, monotonic())

    async def acquire(
        self, demands: Sequence[Demand], fallback_after: float | None
    ) -> Lease | None:
        """None if no backend can take any of them."""
        confirm = self._queue.confirm
        while lease := await self._wait(demands, inf if fallback_after is None else fallback_after):
            is_ours, self._lease = confirm is None or await confirm(lease), None
            if is_ours:
                break
            for demand in demands:  # another replica got there first, so back to the front
                demand.keep_place(since=self.began)
            self._queue.scheduler.release(lease, monotonic())
        return lease

    def wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    async def _wait(self, demands: Sequence[Demand], pause: float) -> Lease | None:
        """A demand joins when those before it have no backend left, or have waited for `pause`."""
        queue, widen_at, joined = self._queue, self.began, 0
        deadline = inf if self._is_admitted else self.began + queue.settings.current.queue.timeout
        while self._lease is None:
            now, is_queued = monotonic(), any(each.place for each in self._tickets)
            if joined < len(demands) and (now >= widen_at or not is_queued):
                demand, joined = demands[joined], joined + 1
                widen_at = min(now, widen_at) + pause if demands[joined:] else inf
                self._tickets.append(Ticket(demand, self._answer))
                queue.scheduler.submit(self._tickets[-1], now)
            elif not is_queued:
                break
            elif now >= deadline:
                raise queue.timed_out("no slot came free")
            else:
                await self._sleep(demands[0], min(deadline, widen_at, now + 3600) - now)
        return self._lease

    async def _sleep(self, demand: Demand, at_most: float) -> None:
        if not self.has_waited and not self._is_admitted:
            if not (demand.first_queued_at or demand.waits_until):
                self._queue.refuse_if_full()
            self._queue.counted += 1
        self.has_waited, loop = True, asyncio.get_running_loop()
        self._before_waiting()
        self._changed, timer = loop.create_future(), loop.call_later(at_most, self.wake)
        try:
            await self._changed
        finally:
            timer.cancel()

    def _answer(self, lease: Lease | None) -> None:
        if lease:
            self._lease = lease
            self._withdraw()
        self.wake()

    def _withdraw(self) -> None:
        while self._tickets:
            self._queue.scheduler.withdraw(self._tickets.pop())
