"""Counts a runner's slots with a few tiny requests, when its own traffic gives no sign."""

import asyncio
from time import monotonic

from app.ollama.replies import InvalidReply, usage_of
from app.ollama.wire import encode
from app.scheduling.runner import Runner
from app.scheduling.scheduler import Scheduler
from app.scheduling.slots import Span, most_at_once
from app.settings import SettingsRef
from app.telemetry.logs import log
from app.upstream.client import Client
from app.upstream.errors import UpstreamError

_MOST_AT_ONCE = 64
_TIME_LIMIT = 120
_REQUEST = {
    "prompt": "1, 2, 3, 4, 5, 6, 7,",  # a model goes on counting, so the answers have one length
    "raw": True,
    "stream": False,
    "options": {"num_predict": 20, "temperature": 0},
}


async def probe_concurrency(
    runner: Runner, scheduler: Scheduler, client: Client, settings: SettingsRef
) -> None:
    try:
        if not await _falls_idle(runner):
            runner.slots.postpone_probe()
            return
        try:
            async with asyncio.timeout(_TIME_LIMIT):
                count = await _count_slots(runner, client, settings)
        except (UpstreamError, InvalidReply, TimeoutError):
            count = None
        runner.slots.probed(count)
        runner.caches.clear()
        if count is None:
            name = runner.backend.name
            log.warning("cannot tell how many slots %s has for %s; set `slots`", name, runner.model)
    finally:
        scheduler.end_probe(runner, monotonic())


async def _falls_idle(runner: Runner) -> bool:
    """Running requests would hide their slots, but one long answer must not idle the others."""
    deadline = monotonic() + 2 + 3 * runner.speed.slot_time.value
    while runner.in_flight and monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return not runner.in_flight


async def _count_slots(runner: Runner, client: Client, settings: SettingsRef) -> int | None:
    async def timed_request() -> Span | None:
        body, sent = encode({"model": runner.info.name} | _REQUEST), monotonic()
        backend, connect = runner.backend.settings, settings.current.timeouts.connect
        with await client.request(backend, "POST", "/api/generate", {}, body, connect) as response:
            reply = await response.read_up_to(2**16)
        return Span.of(usage_of(reply), sent, monotonic())

    most = runner.slots.count
    while most < _MOST_AT_ONCE:
        at_once = 2 * most
        results = await asyncio.gather(*(timed_request() for _ in range(at_once)))
        spans = [span for span in results if span]
        if len(spans) < at_once:
            return None
        most = max(most, most_at_once(spans))
        if most < at_once:
            return most
    runner.slots.saw_at_once(most)
    return None
