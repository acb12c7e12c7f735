"""More models than fit on one machine. How much time goes on swapping them?"""

import asyncio
from collections.abc import Sequence
from functools import partial
from random import Random
from statistics import mean

from bench.balancers import CORRALS, DEFAULT_CORRAL, PEERS
from bench.harness import Bench
from bench.traffic import chat, client, said
from simulator.spec import Spec

_ANSWER_TOKENS, _RATE, _LOAD, _REQUESTS = 40, 200, 0.35, 400
_ANSWER_SECONDS = _ANSWER_TOKENS / _RATE
_DRAWS = 5
"""Where the first few loads happen to fall moves the mean of one draw by a sixth."""


async def _mean_latency(url: str, arrivals: list[tuple[float, str, int]]) -> float:
    async def ask(delay: float, model: str, tokens: int) -> float:
        await asyncio.sleep(delay)
        return (await chat(session, [said(f"At {delay}")], tokens, model)).seconds

    async with client(url) as session:
        return mean(await asyncio.gather(*(ask(*arrival) for arrival in arrivals)))


def _arrivals(
    random: Random, popularity: Sequence[int], backends: int
) -> list[tuple[float, str, int]]:
    clock, arrivals = 0.0, []
    for number in random.choices(range(len(popularity)), popularity, k=_REQUESTS):
        clock += random.expovariate(_LOAD * backends / _ANSWER_SECONDS)
        tokens = round(_ANSWER_TOKENS * random.uniform(0.5, 1.5))
        arrivals.append((clock, f"model-{number}", tokens))
    return arrivals


async def run(bench: Bench) -> None:
    randoms = [Random(bench.seed + draw) for draw in range(_DRAWS)]
    for name, popularity, backends in (
        ("models", (50, 25, 15, 10), 5),
        ("models, 5 on 7", (40, 25, 15, 12, 8), 7),
    ):
        machine = Spec(
            [f"model-{number}" for number in range(len(popularity))],
            tokens_per_second=_RATE,
            load_seconds=5 * _ANSWER_SECONDS,
            max_loaded=1,
            answer_tokens=1000,
        )
        draws: list[dict[str, float]] = []
        for random in randoms if name == "models" else randoms[:1]:
            work = partial(_mean_latency, arrivals=_arrivals(random, popularity, backends))
            contenders = [*CORRALS] if draws else [*CORRALS, *PEERS]
            draws.append(await bench.side_by_side(contenders, [machine] * backends, work))
        latencies = {who: mean(each[who] for each in draws if who in each) for who in draws[0]}
        for contender, latency in latencies.items():
            bench.report(name, contender, latency, "s mean latency")
        ratio = latencies["Corral fastest"] / latencies[DEFAULT_CORRAL]
        bench.report(name, "fastest over the default", ratio, "x", at_most=name == "models")
        for peer in bench.among(*PEERS):
            ratio = latencies[peer] / draws[0]["Corral fastest"]
            bench.report(name, f"{peer} over Corral fastest", ratio, "x", at_least=4)
