"""Measures what some work does to a stream that runs beside it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from itertools import pairwise
from time import monotonic
from typing import NamedTuple

import aiohttp
import psutil

from bench.harness import scratch
from bench.traffic import client, said
from simulator.answers import Answer
from simulator.processes import CorralProcess, SimulatedFleet
from simulator.spec import Spec

Work = Callable[[aiohttp.ClientSession], Awaitable[None]]


class Impact(NamedTuple):
    worst_pause: float
    peak_megabytes: float
    cpu_seconds: float


async def beside_a_stream(work: Work, settings: Mapping[str, object], spec: Spec) -> Impact:
    """The stream is on a backend of its own. The work gets one like `spec`."""
    async with scratch() as (folder, stack):
        ticker = Spec(["ticker"], tokens_per_second=100, answer_tokens=10**5)
        fleets = [SimulatedFleet([each]) for each in (ticker, spec)]
        corral = CorralProcess(folder, {"backends": [each.urls[0] for each in fleets], **settings})
        for process in (*fleets, corral):
            stack.callback(process.kill)
        session, times = await stack.enter_async_context(client(corral.url)), []
        stream = await session.post("/api/chat", json={"model": "ticker", "messages": [said("Hi")]})
        stream.raise_for_status()
        stack.callback(stream.close)

        async def listen() -> None:
            while await stream.content.readany():
                times.append(monotonic())

        stack.callback(asyncio.create_task(listen()).cancel)
        await asyncio.sleep(0.5)
        usage = psutil.Process(corral.popen.pid).cpu_times
        before = sum(usage()[:2])
        await work(session)
        await asyncio.sleep(0.05)
        worst = max(b - a for a, b in pairwise([*times, monotonic()]))
        return Impact(worst, corral.peak_megabytes(), sum(usage()[:2]) - before)


def sending(raw: bytes, path: str = "/api/chat", status: int = 200) -> Work:
    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(raw), 2**18):
            yield raw[start : start + 2**18]
            await asyncio.sleep(0)

    async def send(session: aiohttp.ClientSession) -> None:
        async with session.post(path, data=pieces()) as response:
            reply = await response.read()
        if response.status != status or (status == 200 and not Answer(reply).is_complete):
            raise RuntimeError(f"status {response.status}: {reply[-300:]!r}")

    return send
