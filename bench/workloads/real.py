"""Two real Ollama servers with a core each, driven directly and through each balancer."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from random import Random
from statistics import median
from time import monotonic

import aiohttp

from bench.balancers import DEFAULT_CORRAL, PEERS, start_balancer, tool
from bench.harness import Bench, scratch
from bench.traffic import chat, client, post, said
from bench.workloads.chats import later_first_tokens
from simulator.real import RealOllama

Ask = Callable[[aiohttp.ClientSession, int], Awaitable[object]]

_ROUNDS = 3
_STORY = [said("Write a very long story about a dragon.")]
_WORDS = ("road", "blue", "city", "light", "tree", "river", "house", "dog", "runs", "sleeps")
_BURSTS: dict[str, tuple[int, Ask]] = {
    "short answers": (120, lambda s, n: chat(s, [said(f"Is {n} even?")], 3, "smol")),
    "long answers": (14, lambda s, n: chat(s, _STORY, 80, "smol")),
    "embeddings": (300, lambda s, n: post(s, "/api/embed", {"model": "mini", "input": f"Row {n}"})),
}


async def _rate(urls: Sequence[str], requests: int, ask: Ask) -> float:
    """Each URL gets an equal share at once. Returns the sum of their requests a second."""
    numbers = count()

    async def drive(url: str) -> float:
        async with client(url) as session:
            share, began = requests // len(urls), monotonic()
            await asyncio.gather(*(ask(session, next(numbers)) for _ in range(share)))
            return share / (monotonic() - began)

    return sum(await asyncio.gather(*map(drive, urls)))


async def run(bench: Bench) -> None:
    async with scratch() as (folder, stack):
        direct = []
        for core in (0, 1):
            (home := folder / f"ollama-{core}").mkdir()
            stack.callback((server := RealOllama(tool("ollama"), home, core=core)).kill)
            direct.append(server.stock(smol="smol", mini="mini-embed").start().url)
        balancers = {}
        for name in bench.among(DEFAULT_CORRAL, *PEERS):
            (own := folder / name.split()[0]).mkdir()
            balancer = start_balancer(name, dict.fromkeys(direct, 1), own)
            stack.callback(balancer.process.kill)
            balancers[name] = balancer.url

        for kind, (requests, ask) in _BURSTS.items():
            await _rate(direct, 2, ask)  # loads the model
            shares: dict[str, list[float]] = {name: [] for name in balancers}
            for _ in range(_ROUNDS):
                both = await _rate(direct, requests, ask)
                for name, url in balancers.items():
                    shares[name].append(await _rate([url], requests, ask) / both)
            for name, share in shares.items():
                target = 0.95 * (name == DEFAULT_CORRAL)
                bench.report(f"real, {kind}", name, median(share), "of direct", at_least=target)

        random = Random(bench.seed)
        for name, url in balancers.items():
            openings = [" ".join(random.choices(_WORDS, k=400)) for _ in range(2)]
            wait = await later_first_tokens(url, openings, 6, bench.seed, "smol", tokens=8)
            bench.report("real, chats", name, wait, "s to first token")
