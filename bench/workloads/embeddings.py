"""One client sends hundreds of texts in each call, one call at a time."""

from functools import partial
from random import Random
from time import monotonic

from bench.balancers import CORRALS, TUNED
from bench.harness import Bench
from bench.traffic import client, post
from simulator.spec import Spec


async def _seconds(url: str, calls: list[list[str]]) -> float:
    async with client(url) as session:
        began = monotonic()
        for texts in calls:
            await post(session, "/api/embed", {"model": "embed", "input": texts})
    return monotonic() - began


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    calls = [["word " * random.randint(20, 80) for _ in range(400)] for _ in range(4)]
    tokens = sum(len(text.split()) for texts in calls for text in texts)
    for name, rates in (
        ("embeddings", (6000, 4000, 2500, 1500)),
        ("embeddings, one very slow", (9000, 5000, 500)),
    ):
        specs = [
            Spec(["embed"], prompt_tokens_per_second=rate, seconds_before_slot=0.02)
            for rate in rates
        ]
        times = await bench.side_by_side(
            [*CORRALS, "nginx", TUNED], specs, partial(_seconds, calls=calls)
        )
        for contender, seconds in times.items():
            bench.report(
                name,
                contender,
                seconds * sum(rates) / tokens,
                "x the limit",
                1.15 * (contender in CORRALS),
            )
