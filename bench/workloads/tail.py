"""A small job of long answers, where one backend is twenty times slower than the others."""

import asyncio
from functools import partial
from random import Random
from time import monotonic

from bench.balancers import CORRALS, TUNED
from bench.harness import Bench
from bench.traffic import chat, client, said
from bench.workloads.burst import limit
from simulator.spec import Spec


async def _seconds(url: str, lengths: list[int], stream: bool) -> float:
    async with client(url) as session:
        began = monotonic()
        await asyncio.gather(
            *(
                chat(session, [said(f"Row {n}")], tokens, stream=stream)
                for n, tokens in enumerate(lengths)
            )
        )
    return monotonic() - began


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    for shape, slots, rows in (("tail", (1, 1, 1), 24), ("tail, one large", (4,), 32)):
        lengths = [random.randint(160, 240) for _ in range(rows)]
        specs = [Spec(slots=each, tokens_per_second=200, answer_tokens=1000) for each in slots]
        specs.append(Spec(tokens_per_second=10, answer_tokens=1000))
        peers = [TUNED] * (shape == "tail")  # with nginx the slow machine would take two minutes
        for name, stream, contenders in (
            (shape, False, [*CORRALS, *peers]),
            (f"{shape}, streamed", True, ["Corral fastest"]),
        ):
            times = await bench.side_by_side(
                contenders, specs, partial(_seconds, lengths=lengths, stream=stream)
            )
            for contender, seconds in times.items():
                bench.report(
                    name,
                    contender,
                    seconds / limit(specs, sum(lengths)),
                    "x the limit",
                    1.25 * (contender in CORRALS),
                )
