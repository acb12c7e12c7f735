"""A person chats while another client's work holds every slot."""

import asyncio
from functools import partial
from random import Random
from statistics import median
from time import monotonic

from bench.balancers import CORRALS, TUNED
from bench.harness import Bench
from bench.traffic import chat, client, said
from simulator.spec import Spec

_RATE = 100


async def _measure(
    url: str, lengths: list[int], priority: str, pause: float, seed: int
) -> tuple[list[float], float]:
    """The chatter's waits for a first token, and the seconds that the batch took."""
    random, waits, began = Random(seed), [], monotonic()

    async def batch() -> float:
        rows = (
            chat(hog, [said(f"Row {n}")], tokens, stream=False, priority=priority)
            for n, tokens in enumerate(lengths)
        )
        await asyncio.gather(*rows)
        return monotonic() - began

    async with client(url) as hog, client(url, source="127.0.0.2") as chatter:
        running = asyncio.create_task(batch())
        await asyncio.sleep(1)
        while not running.done():
            waits.append((await chat(chatter, [said("Hello")], 10)).first_token)
            await asyncio.wait([running], timeout=pause * random.uniform(0.5, 1.5))
        return waits[:-1], await running  # the last may have found a machine idle


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    for suffix, slots in (("", (1, 1, 1)), (", 2 machines", (2, 1))):
        specs = [Spec(slots=each, tokens_per_second=_RATE, answer_tokens=1000) for each in slots]
        long = [random.randint(400, 600) for _ in range(15)]
        work = partial(_measure, lengths=long, priority="low", pause=3, seed=bench.seed)
        results = await bench.side_by_side([*CORRALS, TUNED], specs, work)
        name = f"behind{suffix}"
        for contender, (waits, seconds) in results.items():
            bench.report(name, contender, sum(waits) / len(waits), "s to first token")
            bench.report(
                f"{name}, batch", contender, seconds * _RATE * 3 / sum(long), "x the limit"
            )
        for corral in CORRALS if bench.with_peers else ():
            rules, own = (
                sum(waits) / len(waits) for waits in (results[TUNED][0], results[corral][0])
            )
            bench.report(name, f"rules over {corral}", rules / own, "x", at_least=5)

        short = [random.randint(10, 20) for _ in range(300)]
        work = partial(_measure, lengths=short, priority="normal", pause=0.1, seed=bench.seed)
        results = await bench.side_by_side([*CORRALS, TUNED], specs, work)
        name, medians = (
            f"behind, short{suffix}",
            {key: median(waits) for key, (waits, _) in results.items()},
        )
        for contender, wait in medians.items():
            bench.report(name, contender, wait, "s to first token")
        for corral in CORRALS if bench.with_peers else ():
            bench.report(
                name, f"{corral} over rules", medians[corral] / medians[TUNED], "x", at_most=1.5
            )
