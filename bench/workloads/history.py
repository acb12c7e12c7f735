"""Does history stay quick and small with a million requests in a day, and what does it cost?"""

import asyncio
import time
from collections import Counter
from pathlib import Path
from random import Random
from statistics import median

import aiohttp

from app.features.history.store import HistoryStore, history_file
from bench.balancers import Balancer
from bench.harness import Bench, scratch
from bench.pauses import beside_a_stream
from bench.workloads.cost import per_request
from simulator.past import made_up_request
from simulator.processes import CorralProcess, SimulatedFleet
from simulator.spec import Spec

_BACKENDS, _MINUTES, _ROUNDS = 20, 24 * 60, 9


async def _fill(state_file: Path, requests: int, random: Random) -> str:
    """Returns the ID of one that waited, early in the day."""
    store, now, sought = HistoryStore(state_file), int(time.time() // 60), ""
    names = [f"gpu-{each}" for each in range(_BACKENDS)]
    for minute in range(_MINUTES):
        start = (now - _MINUTES + minute) * 60
        records = [
            made_up_request(random, start, f"client-{n % 10}", random.choice(names), minute)
            for n in range(-(-requests // _MINUTES))
        ]
        sought = records[0].id if records[0].queue_seconds else sought
        await store.add(records, {(start // 60, each): Counter(seen=60, busy=30) for each in names})
    await store.close()
    return sought


async def _read(bench: Bench, workload: str, state_file: Path, sought: str) -> float:
    """Returns the peak memory."""
    paths = {
        "a day's timeline": "timeline?span=day",
        "a look-up by ID": f"requests?id={sought}",
        "the day's slowest": "requests?slowest=1",
    }

    async def read(session: aiohttp.ClientSession) -> None:
        for name, path in paths.items():
            began = time.monotonic()
            async with session.get(f"/corral/{path}", raise_for_status=True) as reply:
                if not (await reply.json())["requests"]:
                    raise RuntimeError(f"{path} found nothing")
            target = 0 if "slowest" in path else 1
            bench.report(workload, name, time.monotonic() - began, "s", at_most=target)

    impact = await beside_a_stream(read, {"state": {"path": str(state_file)}}, Spec())
    bench.report(workload, "a stream's worst pause", impact.worst_pause, "s", at_most=0.3)
    bench.report(workload, "peak memory", impact.peak_megabytes, "MB")
    bench.report(workload, "the file", history_file(state_file).stat().st_size / 1e6, "MB")
    return impact.peak_megabytes


async def _cost_ratio(state_file: Path) -> float:
    """Both share one core at once, since a core's speed drifts by more than history costs."""
    async with scratch() as (folder, stack):
        balancers = []
        for path, max_age in ((state_file, "7d"), (folder / "off.db", "0")):
            stack.callback((fleet := SimulatedFleet([Spec(slots=8, answer_tokens=1)] * 4)).kill)
            state = {"path": str(path), "history_max_age": max_age}
            settings = {"backends": fleet.urls, "state": state}
            corral = CorralProcess(folder, settings, wrapper=("taskset", "-c", "0"))
            stack.callback(corral.kill)
            balancers.append(Balancer(corral.url, corral, fleet.urls))
        on, off = await asyncio.gather(*(per_request(each, connections=32) for each in balancers))
        return on / off


async def run(bench: Bench) -> None:
    megabytes = []
    async with scratch() as (folder, _):
        for requests in (100_000, 1_000_000):
            sought = await _fill(full := folder / f"{requests}.db", requests, Random(bench.seed))
            megabytes.append(await _read(bench, f"history, {requests:,} requests", full, sought))
        growth = megabytes[1] / megabytes[0]
        bench.report("history", "memory at ten times the requests", growth, "x", at_most=1.1)
        ratios = [await _cost_ratio(full) for _ in range(_ROUNDS)]
    subject = f"a request's CPU, on over off ({min(ratios):.2f} to {max(ratios):.2f})"
    bench.report("history", subject, median(ratios), "x", at_most=1.05)
