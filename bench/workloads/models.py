"""More models than fit on one machine. How much time goes on swapping them?"""

import asyncio
from functools import partial
from random import Random
from statistics import mean

from bench.balancers import CORRALS, DEFAULT_CORRAL, PEERS
from bench.harness import Bench
from bench.traffic import chat, client, said
from simulator.spec import Spec

_ANSWER_TOKENS, _RATE, _LOAD, _REQUESTS = 40, 200, 0.35, 400
_ANSWER_SECONDS = _ANSWER_TOKENS / _RATE


async def _mean_latency(url: str, arrivals: list[tuple[float, str, int]]) -> float:
    async def ask(delay: float, model: str, tokens: int) -> float:
        await asyncio.sleep(delay)
        return (await chat(session, [said(f"At {delay}")], tokens, model)).seconds

    async with client(url) as session:
        return mean(await asyncio.gather(*(ask(*arrival) for arrival in arrivals)))


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    for name, popularity, backends in (
        ("models", (50, 25, 15, 10), 5),
        ("models, 5 on 7", (40, 25, 15, 12, 8), 7),
    ):
        models = [f"model-{number}" for number in range(len(popularity))]
        machine = Spec(
            models,
            tokens_per_second=_RATE,
            load_seconds=5 * _ANSWER_SECONDS,
            max_loaded=1,
            answer_tokens=1000,
        )
        clock, arrivals = 0.0, []
        for model in random.choices(models, popularity, k=_REQUESTS):
            clock += random.expovariate(_LOAD * backends / _ANSWER_SECONDS)
            arrivals.append((clock, model, round(_ANSWER_TOKENS * random.uniform(0.5, 1.5))))

        work = partial(_mean_latency, arrivals=arrivals)
        latencies = await bench.side_by_side([*CORRALS, *PEERS], [machine] * backends, work)
        for contender, latency in latencies.items():
            bench.report(name, contender, latency, "s mean latency")
        ratio = latencies["Corral fastest"] / latencies[DEFAULT_CORRAL]
        bench.report(name, "fastest over the default", ratio, "x", at_most=name == "models")
        for peer in bench.among(*PEERS):
            ratio = latencies[peer] / latencies["Corral fastest"]
            bench.report(name, f"{peer} over Corral fastest", ratio, "x", at_least=4)
