"""Sends a runner a few tiny requests, to learn what its own traffic does not show."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import monotonic

from app.protocol.replies import InvalidReply
from app.protocol.translation.requests import Unsupported
from app.runtime.tasks import cancel_all
from app.scheduling.estimates import forecast
from app.scheduling.estimates.slots import Span, most_at_once
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Runner
from app.upstream.drivers import Drivers
from app.upstream.errors import UpstreamError

_MOST_AT_ONCE = 64
_TIME_LIMIT = 120
_TOKENS_TO_OVERLAP = 20

Spawn = Callable[[Coroutine[None, None, None]], object]


class RunnerTests:
    def __init__(self, scheduler: Scheduler, drivers: Drivers):
        self._scheduler = scheduler
        self._drivers = drivers

    def run_when_due(self, spawn: Spawn) -> None:
        def count_slots(runner: Runner) -> None:
            spawn(self._count_slots(runner))

        def test_suspect(runner: Runner, generates: bool) -> None:
            spawn(self._test_suspect(runner, generates))

        self._scheduler.estimates.on_slot_test = count_slots
        self._scheduler.health.on_suspect = test_suspect

    async def _count_slots(self, runner: Runner) -> None:
        most, is_exact = None, False
        try:
            if not await _falls_idle(runner):
                return
            most = runner.slots.count
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIME_LIMIT):
                    while most < _MOST_AT_ONCE and not is_exact:
                        if not all(spans := await self._send_together(runner, 2 * most)):
                            break
                        most = max(most, most_at_once(filter(None, spans)))
                        is_exact = most < len(spans)
        finally:
            self._scheduler.estimates.slots_tested(runner, most, is_exact, monotonic())

    async def _test_suspect(self, runner: Runner, generates: bool) -> None:
        """Time behind another request does not count: that may just be a long one."""
        health, backend = self._scheduler.health, runner.backend
        patience = health.timings.frozen_after + 3 * forecast.load_time(runner)
        request = asyncio.create_task(self._send(runner, tokens=int(generates)))
        alone_since, is_hung = monotonic(), False
        try:
            while runner.penalties.is_suspect and backend.health.is_reachable and not is_hung:
                if (await asyncio.wait([request], timeout=0.1))[0]:
                    break
                if backend.in_flight > 1:
                    alone_since = monotonic()
                is_hung = monotonic() - alone_since > patience
        finally:
            request.cancel()
            health.suspect_tested(runner, is_hung, monotonic())

    async def _send_together(self, runner: Runner, count: int) -> list[Span | None]:
        """A machine that vanishes would leave them waiting, and its runner closed to calls."""
        sent = [asyncio.create_task(self._send(runner, _TOKENS_TO_OVERLAP)) for _ in range(count)]
        try:
            while runner.backend.health.is_reachable and not all(each.done() for each in sent):
                await asyncio.wait(sent, timeout=0.1)
            return [each.result() if each.done() else None for each in sent]
        finally:
            await cancel_all(sent)

    async def _send(self, runner: Runner, tokens: int) -> Span | None:
        driver = self._drivers.of(runner.backend)
        with self._scheduler.lease_for_maintenance(runner.backend, monotonic()) as lease:
            with suppress(UpstreamError, InvalidReply, Unsupported):
                usage = await driver.send_test_request(runner.info.name, tokens)
                return Span.of(usage, lease.granted, monotonic())
            return None


async def _falls_idle(runner: Runner) -> bool:
    """Running requests would hide their slots, but one long answer must not idle the others."""
    deadline = monotonic() + 2 + 3 * runner.speed.slot_time.value
    while runner.in_flight and monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return not runner.in_flight
