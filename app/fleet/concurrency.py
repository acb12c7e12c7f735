"""Counts a runner's slots with a few tiny requests, when its own traffic gives no sign."""

import asyncio
from contextlib import suppress
from time import monotonic

from app.ollama.replies import InvalidReply
from app.scheduling.scheduler import Scheduler
from app.scheduling.slots import Span, most_at_once
from app.scheduling.state import Runner
from app.upstream.driver import Driver
from app.upstream.errors import UpstreamError

_MOST_AT_ONCE = 64
_TIME_LIMIT = 120


async def probe_concurrency(runner: Runner, scheduler: Scheduler, driver: Driver) -> None:
    async def timed_request() -> Span | None:
        with scheduler.lease_for_maintenance(runner.backend, monotonic()) as lease:
            with suppress(UpstreamError, InvalidReply):
                usage = await driver.time_test_request(runner.info.name)
                return Span.of(usage, lease.granted, monotonic())
            return None

    if not await _falls_idle(runner):
        scheduler.slot_probe_postponed(runner, monotonic())
        return
    most, is_exact = runner.slots.count, False
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_LIMIT):
                while most < _MOST_AT_ONCE and not is_exact:
                    spans = await asyncio.gather(*(timed_request() for _ in range(2 * most)))
                    if not all(spans):
                        break
                    most = max(most, most_at_once(filter(None, spans)))
                    is_exact = most < len(spans)
    finally:
        scheduler.slots_probed(runner, most, is_exact, monotonic())


async def _falls_idle(runner: Runner) -> bool:
    """Running requests would hide their slots, but one long answer must not idle the others."""
    deadline = monotonic() + 2 + 3 * runner.speed.slot_time.value
    while runner.in_flight and monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return not runner.in_flight
