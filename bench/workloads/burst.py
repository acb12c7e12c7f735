"""500 requests at once on unequal machines. How near to the fleet's limit do they finish?"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from time import monotonic

from bench.balancers import CORRALS, PEERS, TUNED
from bench.harness import Bench, serving
from bench.traffic import chat, client, post, said
from simulator.spec import Spec

FLEET = [
    Spec(slots=slots, tokens_per_second=rate, answer_tokens=1000)
    for slots, rate in ((4, 250), (1, 200), (1, 60))
]


def limit(specs: Sequence[Spec], tokens: int) -> float:
    return tokens / sum(spec.slots * spec.tokens_per_second for spec in specs)


async def finishing_time(urls: Sequence[str], lengths: Sequence[int], is_v1: bool = False) -> float:
    """The requests are dealt out to the URLs in turn."""
    sessions = [client(url) for url in urls]

    async def ask(number: int, tokens: int) -> None:
        session, messages = sessions[number % len(sessions)], [said(f"Row {number}")]
        if is_v1:
            body = {"model": "m", "messages": messages, "max_tokens": tokens}
            await post(session, "/v1/chat/completions", body)
        else:
            await chat(session, messages, tokens)

    began = monotonic()
    await asyncio.gather(*(ask(number, tokens) for number, tokens in enumerate(lengths)))
    elapsed = monotonic() - began
    await asyncio.gather(*(session.close() for session in sessions))
    return elapsed


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    usual = [random.randint(20, 100) for _ in range(500)]
    short = [random.randint(10, 30) for _ in range(500)]
    with_work_first = [replace(spec, seconds_before_slot=0.05) for spec in FLEET]
    other_fleet = [
        Spec(
            slots=random.randint(1, 3),
            tokens_per_second=random.randint(70, 220),
            answer_tokens=1000,
        )
        for _ in range(4)
    ]
    for name, specs, lengths, is_v1, target, peers in (
        ("burst", FLEET, usual, False, 1.10, (*PEERS, TUNED)),
        ("burst, /v1 not streamed", FLEET, usual, True, 1.25, PEERS),
        ("burst, short answers", with_work_first, short, False, 1.12, PEERS),
        ("burst, random fleet", other_fleet, usual, False, 1.10, ()),
    ):
        for contender in bench.among(*CORRALS, *peers):
            async with serving(contender, specs) as url:
                seconds = await finishing_time([url], lengths, is_v1)
            ratio, at_most = seconds / limit(specs, sum(lengths)), target * (contender in CORRALS)
            bench.report(name, contender, ratio, "x the limit", at_most)
