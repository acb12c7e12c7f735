"""Do reports stay quick, and memory flat, when millions of requests have been recorded?"""

import time
from collections import Counter
from pathlib import Path
from random import Random

from app.storage.sqlite import SqliteState
from app.storage.state import UsageKey
from bench.harness import Bench, scratch
from bench.traffic import client
from simulator.processes import CorralProcess, SimulatedFleet
from simulator.spec import Spec

_DAYS, _USERS, _MODELS, _BACKENDS = 30, 100, 5, 4
_REPORTS = ("client,user", "day,client,user,model")


async def _fill(path: Path, requests: int, random: Random) -> None:
    """Every user asks every model at every hour, which makes more rows than real use would."""
    store, now = SqliteState(path), int(time.time() // 3600)
    kinds = [
        ("webui", f"user-{user}@lab.example", f"model-{model}:latest", f"gpu-{backend}")
        for user in range(_USERS)
        for model in range(_MODELS)
        for backend in range(_BACKENDS)
    ]
    for hour in range(now - 24 * _DAYS, now):
        asked = Counter(random.choices(kinds, k=-(-requests // (24 * _DAYS))))
        rows = {UsageKey(hour, *kind): (n, 900 * n, 200 * n, 0) for kind, n in asked.items()}
        await store.add_usage(str(hour), rows, {})
    await store.close()


async def run(bench: Bench) -> None:
    megabytes = []
    for requests in (500_000, 5_000_000):
        workload = f"usage, {requests:,} requests"
        async with scratch() as (folder, stack):
            await _fill(path := folder / "state.db", requests, Random(bench.seed))
            stack.callback((fleet := SimulatedFleet([Spec()])).kill)
            corral = CorralProcess(folder, {"backends": fleet.urls, "state": {"path": str(path)}})
            stack.callback(corral.kill)
            session = await stack.enter_async_context(client(corral.url))
            for by in _REPORTS:
                began = time.monotonic()
                async with session.get(f"/corral/usage?by={by}", raise_for_status=True) as reply:
                    await reply.read()
                bench.report(workload, f"a week by {by}", time.monotonic() - began, "s", at_most=1)
            megabytes.append(corral.peak_megabytes())
            bench.report(workload, "peak memory", megabytes[-1], "MB")
            bench.report(workload, "the file", path.stat().st_size / 1e6, "MB")
    bench.report("usage", "memory at ten times the requests", megabytes[1] / megabytes[0], "x", 1.1)
