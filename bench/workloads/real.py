"""Two real Ollama servers with a core each, driven directly and through each balancer."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from random import Random
from time import monotonic

import aiohttp

from bench.balancers import DEFAULT_CORRAL, PEERS, start_balancer, tool
from bench.harness import Bench, scratch
from bench.traffic import chat, client, post, said
from bench.workloads.chats import later_first_tokens
from simulator.real import RealOllama

Ask = Callable[[aiohttp.ClientSession, int], Awaitable[object]]

_ROUNDS = 10
_STORY = [said("Write a very long story about a dragon.")]
_WORDS = ("road", "blue", "city", "light", "tree", "river", "house", "dog", "runs", "sleeps")
_BURSTS: dict[str, tuple[int, Ask]] = {
    "short answers": (80, lambda s, n: chat(s, [said(f"Is {n} even?")], 3, "smol")),
    "long answers": (10, lambda s, n: chat(s, _STORY, 80, "smol")),
    "embeddings": (240, lambda s, n: post(s, "/api/embed", {"model": "mini", "input": f"Row {n}"})),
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
            balancers[name] = balancer

        for kind, (requests, ask) in _BURSTS.items():
            await _rate(direct, 2, ask)  # loads the model
            ways = {"direct": direct} | {name: [each.url] for name, each in balancers.items()}
            rates, corral = dict.fromkeys(ways, 0.0), balancers[DEFAULT_CORRAL]
            cpu = seconds = 0.0
            for round_ in range(_ROUNDS):
                for name in [*ways][:: (-1) ** round_]:  # to and fro, so that drift cancels out
                    before, rate = corral.cpu_seconds(), await _rate(ways[name], requests, ask)
                    rates[name] += rate
                    if name == DEFAULT_CORRAL:
                        cpu += corral.cpu_seconds() - before
                        seconds += requests / rate
            for name in balancers:
                share = rates[name] / rates["direct"]
                bench.report(f"real, {kind}", name, share, "of direct")
            if bench.with_peers:
                share = rates[DEFAULT_CORRAL] / max(map(rates.__getitem__, PEERS))
                target = 0.95 * (kind != "embeddings")
                bench.report(
                    f"real, {kind}", "Corral over the better peer", share, "x", at_least=target
                )
            bench.report(f"real, {kind}", "Corral's own CPU", cpu / seconds / 2, "of the two cores")

        random = Random(bench.seed)
        texts = [" ".join(random.choices(_WORDS, k=40)) for _ in range(300)]

        def embed_all(session: aiohttp.ClientSession, _: int) -> Awaitable[object]:
            return post(session, "/api/embed", {"model": "mini", "input": texts})

        through = balancers[DEFAULT_CORRAL].url
        urls = (direct[0], through, through, direct[1]) * (_ROUNDS // 2)
        calls = [(url == through, 1 / await _rate([url], 1, embed_all)) for url in urls]
        split = sum(seconds for is_split, seconds in calls if is_split)
        speed_up = sum(seconds for is_split, seconds in calls if not is_split) / split
        bench.report(
            "real, one call of 300 texts", DEFAULT_CORRAL, speed_up, "x one server", at_least=1.7
        )

        for name, balancer in balancers.items():
            openings = [" ".join(random.choices(_WORDS, k=400)) for _ in range(2)]
            wait = await later_first_tokens(balancer.url, openings, 6, bench.seed, "smol", tokens=8)
            bench.report("real, chats", name, wait, "s to first token")
