"""More long sessions than slots, on backends that keep displaced prompts in RAM."""

import asyncio
from functools import partial
from random import Random
from statistics import mean

from bench.balancers import CORRALS, DEFAULT_CORRAL, TUNED
from bench.harness import Bench
from bench.traffic import chat, client, said
from simulator.spec import NEW, Spec

_TURNS, _TOKENS, _OPENING = 10, 30, 2400
_MACHINE = Spec(
    tokens_per_second=200,
    prompt_tokens_per_second=2000,
    answer_tokens=1000,
    version=NEW,
    context=32768,
)


async def _mean_turn(url: str, sessions: int, seed: int) -> float:
    """From each session's second turn on: the first must be read, whoever balances."""

    async def work(number: int) -> list[float]:
        random, seconds = Random(seed * 100 + number), []
        messages = [said(" ".join(f"w{random.randrange(1000)}" for _ in range(_OPENING)))]
        await asyncio.sleep(random.uniform(0, 2))
        for turn in range(_TURNS):
            answer = await chat(session, messages, _TOKENS)
            messages += [said(answer.text, "assistant"), said(f"Tool result {turn}. " * 15)]
            seconds.append(answer.seconds)
            await asyncio.sleep(random.uniform(0.1, 0.5))
        return seconds[1:]

    async with client(url) as session:
        return mean(
            turn for each in await asyncio.gather(*map(work, range(sessions))) for turn in each
        )


async def run(bench: Bench) -> None:
    for name, sessions, backends in (("agents", 12, 4), ("agents, 8 on 3", 8, 3)):
        work = partial(_mean_turn, sessions=sessions, seed=bench.seed)
        turns = await bench.side_by_side([*CORRALS, "nginx", TUNED], [_MACHINE] * backends, work)
        for contender, seconds in turns.items():
            bench.report(name, contender, seconds, "s a turn")
        if bench.with_peers:
            bench.report(
                name,
                "Corral fastest over rules",
                turns["Corral fastest"] / turns[TUNED],
                "x",
                at_most=1.1,
            )
            bench.report(
                name,
                f"nginx over {DEFAULT_CORRAL}",
                turns["nginx"] / turns[DEFAULT_CORRAL],
                "x",
                at_least=1.2,
            )
