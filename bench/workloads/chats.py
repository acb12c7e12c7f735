"""Long conversations with pauses. Does each turn find its prompt cache?"""

import asyncio
from dataclasses import replace
from functools import partial
from random import Random
from statistics import mean

from bench.balancers import CORRALS, PEERS, TUNED
from bench.harness import Bench
from bench.traffic import chat, client, said
from simulator.spec import NEW, OLD, Spec

_MACHINE = Spec(tokens_per_second=100, prompt_tokens_per_second=2000, answer_tokens=1000)


async def later_first_tokens(
    url: str, openings: list[str], turns: int, seed: int, model: str = "m", tokens: int = 30
) -> float:
    """The mean wait for the first token, from each conversation's second turn on."""

    async def converse(number: int, opening: str) -> list[float]:
        random, messages, waits = Random(seed * 100 + number), [said(opening)], []
        for turn in range(turns):
            await asyncio.sleep(random.uniform(0.1, 1))
            answer = await chat(session, messages, tokens, model)
            messages += [said(answer.text, "assistant"), said(f"Go on, for time {turn}. " * 4)]
            waits.append(answer.first_token)
        return waits[1:]

    async with client(url) as session:
        waits = await asyncio.gather(*(converse(n, opening) for n, opening in enumerate(openings)))
    return mean(wait for conversation in waits for wait in conversation)


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    for name, conversations, backends, version in (
        ("chats", 5, 6, OLD),
        ("chats, 3 on 3", 3, 3, OLD),
        ("chats, Ollama 0.40", 5, 6, NEW),
    ):
        openings = [
            " ".join(f"w{random.randrange(1000)}" for _ in range(3000))
            for _ in range(conversations)
        ]
        work = partial(later_first_tokens, openings=openings, turns=10, seed=bench.seed)
        waits = await bench.side_by_side(
            [*CORRALS, *PEERS, TUNED], [replace(_MACHINE, version=version)] * backends, work
        )
        for contender, wait in waits.items():
            bench.report(name, contender, wait, "s to first token")
        for corral in CORRALS if "nginx" in waits else ():
            bench.report(
                name, f"nginx over {corral}", waits["nginx"] / waits[corral], "x", at_least=10
            )
