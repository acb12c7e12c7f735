"""One client queues a backlog. How long does another wait to chat?"""

import asyncio
from functools import partial
from random import Random
from statistics import median

from bench.balancers import CORRALS, PEERS, TUNED
from bench.harness import Bench
from bench.traffic import chat, client, said
from simulator.spec import Spec


async def _chatters_waits(url: str, seed: int) -> list[float]:
    random, waits = Random(seed), []
    async with client(url) as hog, client(url, source="127.0.0.2") as chatter:
        backlog = asyncio.gather(
            *(chat(hog, [said(f"Row {row}")], random.randint(20, 60)) for row in range(200))
        )
        await asyncio.sleep(2)
        while not backlog.done():
            waits.append((await chat(chatter, [said("Hello")], 20)).first_token)
            await asyncio.sleep(random.uniform(0.5, 1.5))
        await backlog
    return waits


async def run(bench: Bench) -> None:
    for name, rates in (("fairness", (100, 100, 100)), ("fairness, unequal", (200, 120, 80))):
        specs = [Spec(tokens_per_second=rate, answer_tokens=1000) for rate in rates]
        work = partial(_chatters_waits, seed=bench.seed)
        samples = await bench.side_by_side([*CORRALS, *PEERS, TUNED], specs, work)
        waits = {contender: median(each) for contender, each in samples.items()}
        for contender, wait in waits.items():
            bench.report(name, contender, wait, "s to first token")
            # A long wait leaves time for few chats, so the median can hide it.
            bench.report(f"{name}, worst", contender, max(samples[contender]), "s to first token")
        for corral in CORRALS if "nginx" in waits else ():
            # On unequal machines nginx's median only shows that it leaves the fast one idle.
            judge = max if "unequal" in name else median
            ratio = judge(samples["nginx"]) / judge(samples[corral])
            bench.report(name, f"nginx over {corral}", ratio, "x", at_least=20)
