"""Large bodies and slow templates. How long does a running stream pause, and what does it take?"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from itertools import pairwise
from time import monotonic
from typing import Any

import aiohttp
import psutil

from bench.harness import Bench, scratch
from bench.traffic import client, said
from simulator.processes import CorralProcess, SimulatedFleet
from simulator.spec import Spec

_QUADRATIC = "{% for a in input.split() %}{% for b in input.split() %}{% endfor %}{% endfor %}"
_SETTINGS = {
    "aliases": {"alias": "m"},
    "limits": {"max_buffered": "100MiB"},
    "pipelines": {
        "each": {
            "steps": [{"name": "s", "model": "m", "for_each": "range(64)", "prompt": "{{ input }}"}]
        },
        "slow": {"timeout": "1s", "steps": [{"name": "s", "model": "m", "prompt": _QUADRATIC}]},
    },
}

Work = Callable[[aiohttp.ClientSession], Awaitable[None]]


def _sending(body: dict[str, Any], status: int = 200) -> Work:
    raw = json.dumps(body, ensure_ascii=False).encode()

    async def pieces() -> Any:
        for start in range(0, len(raw), 2**18):
            yield raw[start : start + 2**18]
            await asyncio.sleep(0)

    async def send(session: aiohttp.ClientSession) -> None:
        async with session.post("/api/chat", data=pieces()) as response:
            if response.status != status or (
                status == 200 and b'"done":true' not in await response.read()
            ):
                raise RuntimeError(f"status {response.status}: {await response.text()}")

    return send


def _with_image(model: str, megabytes: int) -> Work:
    question = {**said("What is this? \N{THINKING FACE}"), "images": ["A" * megabytes * 10**6]}
    return _sending({"model": model, "messages": [question]})


async def _measure(work: Work) -> tuple[float, float, float]:
    """The worst pause of a stream on another backend, Corral's peak megabytes, and its CPU time."""
    async with scratch() as (folder, stack):
        ticker = Spec(["ticker"], tokens_per_second=100, answer_tokens=10**5)
        fleets = [SimulatedFleet([spec]) for spec in (ticker, Spec(slots=4))]
        corral = CorralProcess(folder, {"backends": [each.urls[0] for each in fleets], **_SETTINGS})
        for process in (*fleets, corral):
            stack.callback(process.kill)
        session, times = await stack.enter_async_context(client(corral.url)), []
        stream = await session.post("/api/chat", json={"model": "ticker", "messages": [said("Hi")]})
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
        return (
            max(b - a for a, b in pairwise(times)),
            corral.peak_megabytes(),
            sum(usage()[:2]) - before,
        )


async def _backlog(session: aiohttp.ClientSession, contexts: list[int]) -> None:
    bodies = (
        {"model": "m", "messages": [said("Hi")], "options": {"num_ctx": each}} for each in contexts
    )
    await asyncio.gather(*(_sending(body)(session) for body in bodies))


async def run(bench: Bench) -> None:
    for name, work, most_memory in (
        ("a 6 MB image, by an alias", _with_image("alias", 6), 0),
        ("a 60 MB image, by an alias", _with_image("alias", 60), 300),
        ("a 20 MB image to 64 items", _with_image("each", 20), 200),
        (
            "a quadratic template",
            _sending({"model": "slow", "messages": [said("word " * 186_000)]}, 504),
            0,
        ),
    ):
        pause, megabytes, seconds = await _measure(work)
        bench.report(f"heavy, {name}", "worst pause of a stream", pause, "s", at_most=0.3)
        bench.report(f"heavy, {name}", "peak memory", megabytes, "MB", at_most=most_memory)
        bench.report(f"heavy, {name}", "CPU", seconds, "s")
    *_, alike = await _measure(lambda session: _backlog(session, [2048] * 2000))
    *_, unlike = await _measure(lambda session: _backlog(session, [*range(2048, 4048)]))
    bench.report(
        "heavy, 2,000 queued", "CPU with each its own num_ctx", unlike / alike, "x", at_most=2
    )
