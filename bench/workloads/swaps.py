"""Backlogs for more models than there are backends, each of which fits one."""

import asyncio
from functools import partial
from random import Random
from time import monotonic

from bench.balancers import CORRALS, TUNED
from bench.harness import Bench
from bench.traffic import chat, client, said
from simulator.spec import Spec

_RATE, _LOAD = 200, 1.0


async def _seconds(url: str, rows: list[tuple[str, int]]) -> float:
    async with client(url) as session:
        began = monotonic()
        await asyncio.gather(
            *(
                chat(session, [said(f"Row {n}")], tokens, model)
                for n, (model, tokens) in enumerate(rows)
            )
        )
    return monotonic() - began


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    for name, model_count, backends in (("swaps", 3, 2), ("swaps, 4 on 3", 4, 3)):
        models = [f"model-{number}" for number in range(model_count)]
        rows = [(model, random.randint(20, 60)) for _ in range(50) for model in models]
        machine = Spec(
            models, tokens_per_second=_RATE, load_seconds=_LOAD, max_loaded=1, answer_tokens=1000
        )
        # For all to end together, each backend but one must take on a part of a second model.
        loads = model_count + backends - 1
        limit = (sum(tokens for _, tokens in rows) / _RATE + loads * _LOAD) / backends
        peers = [TUNED] * (name == "swaps")
        times = await bench.side_by_side(
            [*CORRALS, *peers], [machine] * backends, partial(_seconds, rows=rows)
        )
        for contender, seconds in times.items():
            bench.report(
                name, contender, seconds / limit, "x the limit", 1.2 * (contender in CORRALS)
            )
