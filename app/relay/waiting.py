"""Waits in the scheduler's queue for the first of several models to have a slot."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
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
        self._confirm = confirm

    async def acquire(
        self, demands: Sequence[Demand], fallback_after: float | None
    ) -> Lease | None:
        """None if no backend can take any of them."""
        scheduler, limits, began = self._scheduler, self._settings.current.queue, monotonic()
        while lease := await _wait(scheduler, demands, fallback_after, limits, began):
            is_ours = False
            try:
                is_ours = self._confirm is None or await self._confirm(lease)
            finally:
                if not is_ours:
                    scheduler.revoke(lease, monotonic())
            if is_ours:
                return lease
            for demand in demands:  # another replica got there first, so back to the front
                demand.keep_place(since=began)
        return None


async def _wait(
    scheduler: Scheduler,
    demands: Sequence[Demand],
    fallback_after: float | None,
    limits: QueueSettings,
    began: float,
) -> Lease | None:
    """A demand joins when those before it have no backend left, or have waited `fallback_after`."""
    tickets = _Tickets(scheduler)
    now = monotonic()
    deadline, widen_at, joined = began + limits.timeout, began, 0
    try:
        while tickets.lease is None:
            if joined < len(demands) and (now >= widen_at or not tickets.waiting):
                demand, joined = demands[joined], joined + 1
                widen_at = min(now, widen_at) + (fallback_after or inf) if demands[joined:] else inf
                tickets.submit(demand, now)
                is_newcomer = tickets.waiting == 1 and demand.first_queued_at is None
                if is_newcomer and scheduler.queued > limits.max_requests:
                    message = "the queue is full (queue.max_requests); try again"
                    raise ApiError(503, message, code=ErrorCode.QUEUE_FULL)
            elif not tickets.waiting:
                return None
            elif now >= deadline:
                message = f"no slot came free within {limits.timeout:g}s (queue.timeout)"
                raise ApiError(504, message, code=ErrorCode.QUEUE_TIMEOUT)
            else:
                await tickets.changed(within=min(deadline, widen_at) - now)
                now = monotonic()
    except BaseException:
        tickets.withdraw()
        if tickets.lease:  # granted just as the wait was cancelled
            scheduler.release(tickets.lease, monotonic())
        raise
    return tickets.lease


class _Tickets:
    def __init__(self, scheduler: Scheduler):
        self._scheduler = scheduler
        self._tickets: list[Ticket] = []
        self._changed: asyncio.Future[None] | None = None
        self.waiting = 0
        self.lease: Lease | None = None

    def submit(self, demand: Demand, now: float) -> None:
        self.waiting += 1
        self._tickets.append(Ticket(demand, self._answer))
        self._scheduler.submit(self._tickets[-1], now)

    def withdraw(self) -> None:
        while self._tickets:
            self._scheduler.withdraw(self._tickets.pop())
        self.waiting = 0

    async def changed(self, within: float) -> None:
        loop = asyncio.get_running_loop()
        self._changed = loop.create_future()
        timer = loop.call_later(within, self._wake)
        try:
            await self._changed
        finally:
            timer.cancel()

    def _answer(self, lease: Lease | None) -> None:
        self.waiting -= 1
        if lease:
            self.lease = lease
            self.withdraw()
        self._wake()

    def _wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)
