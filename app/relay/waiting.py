"""Waits in the scheduler's queue for the first of several models to have a slot."""

import asyncio
from collections.abc import Sequence
from math import inf
from time import monotonic

from app.ollama.errors import ApiError
from app.scheduling.demand import Demand
from app.scheduling.queue import Ticket
from app.scheduling.runner import Lease
from app.scheduling.scheduler import Scheduler
from app.settings.schema import QueueSettings


async def wait_for_lease(
    scheduler: Scheduler,
    demands: Sequence[Demand],
    fallback_after: float | None,
    limits: QueueSettings,
) -> Lease | None:
    """None if no backend can take any of them.

    Each demand joins when those before it have no backend left, or have waited `fallback_after`.
    """
    tickets = _Tickets(scheduler)
    now = monotonic()
    deadline, widen_at, joined = now + limits.timeout, now, 0
    try:
        while tickets.lease is None:
            if joined < len(demands) and (now >= widen_at or not tickets.waiting):
                demand, joined = demands[joined], joined + 1
                widen_at = now + fallback_after if fallback_after and joined < len(demands) else inf
                tickets.submit(demand, now)
                is_newcomer = tickets.waiting == 1 and not demand.is_resumed
                if is_newcomer and scheduler.queued > limits.max_requests:
                    raise ApiError(503, "the queue is full (queue.max_requests); try again")
            elif not tickets.waiting:
                return None
            elif now >= deadline:
                raise ApiError(504, f"no slot came free within {limits.timeout:g}s (queue.timeout)")
            else:
                await tickets.news(within=min(deadline, widen_at) - now)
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
        self._news: asyncio.Future[None] | None = None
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

    async def news(self, within: float) -> None:
        loop = asyncio.get_running_loop()
        self._news = loop.create_future()
        timer = loop.call_later(within, self._wake)
        try:
            await self._news
        finally:
            timer.cancel()

    def _answer(self, lease: Lease | None) -> None:
        self.waiting -= 1
        if lease:
            self.lease = lease
            self.withdraw()
        self._wake()

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)
