"""Does a turn cost more when many conversations are stored?"""

import os
from pathlib import Path
from random import Random
from statistics import median

import psutil

from app.features.conversations.expiry import microseconds
from app.features.conversations.sqlite import SqliteStore
from app.features.conversations.store import Head, Turn
from bench.harness import Bench, scratch
from bench.traffic import client, post, said
from simulator.processes import CorralProcess, SimulatedFleet
from simulator.spec import Spec


async def _fill(path: Path, count: int) -> None:
    store = SqliteStore(path)
    turn = Turn("native", [said("A question. " * 20), said("An answer. " * 40, "assistant")])
    for number in range(count):
        now = microseconds()
        await store.append(Head("", f"c{number}", now, now, "m", turns=1), [turn])
    await store.close()


async def run(bench: Bench) -> None:
    random, sizes = Random(bench.seed), (1000, 100_000)
    async with scratch() as (folder, stack):
        stack.callback((fleet := SimulatedFleet([Spec()])).kill)
        corrals, sessions = {}, {}
        for stored in sizes:
            await _fill(path := folder / f"{stored}.db", stored)
            settings = {"backends": fleet.urls, "conversations": {"path": str(path)}}
            corrals[stored] = CorralProcess(folder, settings)
            stack.callback(corrals[stored].kill)
            sessions[stored] = await stack.enter_async_context(client(corrals[stored].url))
        os.sync()

        times: dict[int, list[float]] = {stored: [] for stored in sizes}
        for stored in sizes * 1000:  # in turn, so that the machine's moods affect both alike
            headers = {"X-Corral-Conversation": f"c{random.randrange(stored)}"}
            turn = await post(
                sessions[stored], "/api/chat", {"messages": [said("More")]}, headers=headers
            )
            times[stored].append(turn.seconds * 1000)
        megabytes = [
            psutil.Process(each.popen.pid).memory_info().rss / 1e6 for each in corrals.values()
        ]

    costs = [median(each) for each in times.values()]
    for name, figures, unit, target in (
        ("turn", costs, "ms", 1.5),
        ("memory", megabytes, "MB", 1.1),
    ):
        for stored, figure in zip(sizes, figures, strict=True):
            bench.report(f"conversations, {name}", f"{stored:,} stored", figure, unit)
        bench.report(
            f"conversations, {name}", "100,000 over 1,000", figures[1] / figures[0], "x", target
        )
