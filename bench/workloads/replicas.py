"""The burst, dealt out to three replicas that share one store."""

import asyncio
from random import Random
from time import monotonic

from bench.balancers import tool
from bench.harness import Bench, scratch
from bench.traffic import chat, client, said
from bench.workloads.burst import FLEET, finishing_time, limit
from simulator.processes import CorralProcess, SimulatedFleet
from simulator.valkey import Valkey


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    lengths = [random.randint(20, 100) for _ in range(500)]
    for name, is_told in (("replicas, slots learned", False), ("replicas, slots set", True)):
        async with scratch() as (folder, stack):
            stack.callback((fleet := SimulatedFleet(FLEET)).kill)
            stack.callback((store := Valkey(tool("valkey-server", "redis-server"), folder)).kill)
            backends = [
                {"url": url, "slots": spec.slots if is_told else "auto"}
                for url, spec in zip(fleet.urls, FLEET, strict=True)
            ]
            settings = {"backends": backends, "cluster": {"url": store.url}}
            replicas = [CorralProcess(folder, settings) for _ in range(3)]
            for replica in replicas:
                stack.callback(replica.kill)
            seconds = await finishing_time([replica.url for replica in replicas], lengths)
            bench.report(
                name, "finishing time", seconds / limit(FLEET, sum(lengths)), "x the limit", 1.15
            )

            fullest = 0.0
            for url, spec in zip(fleet.urls, FLEET, strict=True):
                async with client(url) as session, session.get("/simulator/counts") as response:
                    fullest = max(fullest, (await response.json())["most"] / spec.slots)
            if is_told:
                bench.report(name, "most in flight", fullest, "x the slots", at_most=1)
                bench.report(
                    name, "a killed replica's slots return", await _return(*replicas[:2]), "s", 15
                )


async def _return(doomed: CorralProcess, survivor: CorralProcess) -> float:
    async with client(doomed.url) as first, client(survivor.url) as second:
        holders = asyncio.gather(
            *(chat(first, [said("Hi")], 1000) for _ in range(6)), return_exceptions=True
        )
        await asyncio.sleep(1)
        doomed.kill()
        began = monotonic()
        await asyncio.gather(holders, chat(second, [said("Hi")], 1))
    return monotonic() - began
