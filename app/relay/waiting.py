"""Waits in the scheduler's queue for the first of several models to have a slot."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from math import inf
from time import monotonic

from app.errors import ApiError, ErrorCode
from app.scheduling.demand import Demand
from app.scheduling.queue import Ticket
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease
from app.settings import SettingsRef
from app.settings.schema import QueueSettings

Confirm = Callable[[Lease], Awaitable[bool]]
"""In a cluster, asks whether a lease is really this replica's to use."""


class LeaseQueue:
    def __init__(self, scheduler: Scheduler, settings: SettingsRef, confirm: Confirm | None):
        self._scheduler = scheduler
        self._settings = settings
        self.confirm = confirm
        self._asleep: dict[_Tickets, None] = {}

    def check_again(self) -> None:
        """Has every waiting call run its `before_waiting`, which may now refuse it."""
        for tickets in self._asleep:
            tickets.wake()

    async def acquire(
        self,
        demands: Sequence[Demand],
        fallback_after: float | None,
        since: float | None = None,
        *,
        before_waiting: Callable[[], None],
    ) -> tuple[Lease | None, bool]:
        """None if no backend can take any of them. Also says whether it had to wait."""
        scheduler, limits = self._scheduler, self._settings.current.queue
        began = since or monotonic()
        while lease := await _wait(
            tickets := _Tickets(scheduler, self._asleep),
            demands,
            fallback_after,
            limits,
            began,
            before_waiting,
        ):
            is_ours = False
            try:
                is_ours = self.confirm is None or await self.confirm(lease)
            finally:
                if not is_ours:
                    scheduler.revoke(lease, monotonic())
            if is_ours:
                break
            for demand in demands:  # another replica got there first, so back to the front
                demand.keep_place(since=began)
        return lease, tickets.has_waited

    @asynccontextmanager
    async def waiting_for(
        self, turn: AbstractAsyncContextManager[object], what: str
    ) -> AsyncIterator[None]:
        """Holds something other than a slot, and waits for it within the queue's limits."""
        scheduler, limits = self._scheduler, self._settings.current.queue
        async with AsyncExitStack() as stack:
            try:
                with scheduler.parking():
                    async with asyncio.timeout(limits.timeout):
                        await stack.enter_async_context(turn)
            except TimeoutError:
                raise _timed_out(what, limits) from None
            yield

    def refuse_if_full(self) -> None:
        waiting = self._scheduler.queued + self._scheduler.parked
        if waiting >= self._settings.current.queue.max_requests:
            raise _full()


def _full() -> ApiError:
    message = "the queue is full (queue.max_requests); try again"
    return ApiError(503, message, code=ErrorCode.QUEUE_FULL)


def _timed_out(what: str, limits: QueueSettings) -> ApiError:
    message = f"{what} within {limits.timeout:g}s (queue.timeout)"
    return ApiError(504, message, code=ErrorCode.QUEUE_TIMEOUT)


async def _wait(
    tickets: "_Tickets",
    demands: Sequence[Demand],
    fallback_after: float | None,
    limits: QueueSettings,
    began: float,
    before_waiting: Callable[[], None],
) -> Lease | None:
    """A demand joins when those before it have no backend left, or have waited `fallback_after`."""
    scheduler, now = tickets.scheduler, monotonic()
    deadline, widen_at, joined = began + limits.timeout, began, 0
    pause = inf if fallback_after is None else fallback_after
    try:
        while tickets.lease is None:
            if joined < len(demands) and (now >= widen_at or not tickets.waiting):
                demand, joined = demands[joined], joined + 1
                widen_at = min(now, widen_at) + pause if demands[joined:] else inf
                tickets.submit(demand, now)
                is_accepted = demand.first_queued_at or demand.waits_until
                is_newcomer = tickets.waiting == 1 and not is_accepted
                if is_newcomer and scheduler.queued + scheduler.parked > limits.max_requests:
                    raise _full()
            elif not tickets.waiting:
                return None
            elif now >= deadline:
                raise _timed_out("no slot came free", limits)
            else:
                before_waiting()
                await tickets.changed(within=min(deadline, widen_at) - now)
                now = monotonic()
    except BaseException:
        tickets.withdraw()
        if tickets.lease:  # granted just as the wait was cancelled
            scheduler.release(tickets.lease, monotonic())
        raise
    return tickets.lease


class _Tickets:
    def __init__(self, scheduler: Scheduler, asleep: "dict[_Tickets, None]"):
        self.scheduler = scheduler
        self._asleep = asleep
        self._tickets: list[Ticket] = []
        self._changed: asyncio.Future[None] | None = None
        self.waiting = 0
        self.has_waited = False
        self.lease: Lease | None = None

    def submit(self, demand: Demand, now: float) -> None:
        self.waiting += 1
        self._tickets.append(Ticket(demand, self._answer))
        self.scheduler.submit(self._tickets[-1], now)

    def withdraw(self) -> None:
        while self._tickets:
            self.scheduler.withdraw(self._tickets.pop())
        self.waiting = 0

    async def changed(self, within: float) -> None:
        loop = asyncio.get_running_loop()
        self._changed, self.has_waited = loop.create_future(), True
        timer = loop.call_later(within, self.wake)
        self._asleep[self] = None
        try:
            await self._changed
        finally:
            del self._asleep[self]
            timer.cancel()

    def _answer(self, lease: Lease | None) -> None:
        self.waiting -= 1
        if lease:
            self.lease = lease
            self.withdraw()
        self.wake()

    def wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)
