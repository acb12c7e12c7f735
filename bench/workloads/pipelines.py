"""What does a step add to its calls, and do independent steps overlap?"""

from statistics import median

from bench.harness import Bench, scratch
from bench.traffic import chat, client, said
from simulator.processes import CorralProcess, SimulatedFleet
from simulator.spec import Spec

_CHAIN = 5


async def run(bench: Bench) -> None:
    chain = [
        {
            "name": f"s{n}",
            "model": "m",
            "prompt": f"{{{{ steps.s{n - 1} }}}}" if n else "{{ input }}",
        }
        for n in range(_CHAIN)
    ]
    fan = [
        {
            "name": f"s{tokens}",
            "model": "slow",
            "prompt": "{{ input }}",
            "options": {"num_predict": tokens},
        }
        for tokens in (20, 30, 50)
    ]
    last = {
        "name": "last",
        "model": "m",
        "prompt": "{{ steps.s20 }} {{ steps.s30 }} {{ steps.s50 }}",
    }
    specs = [
        Spec(answer_tokens=1),
        Spec(["slow"], slots=3, tokens_per_second=100, answer_tokens=50),
    ]
    async with scratch() as (folder, stack):
        stack.callback((fleet := SimulatedFleet(specs)).kill)
        pipelines = {"chain": {"steps": chain}, "fan": {"steps": [*fan, last]}}
        stack.callback(
            (corral := CorralProcess(folder, {"backends": fleet.urls, "pipelines": pipelines})).kill
        )

        async def seconds(url: str, model: str, times: int) -> float:
            async with client(url) as session:
                return median(
                    [(await chat(session, [said("Hi")], 50, model)).seconds for _ in range(times)]
                )

        direct, chained = (
            await seconds(fleet.urls[0], "m", 500),
            await seconds(corral.url, "chain", 500),
        )
        added = (chained / _CHAIN - direct) * 1000
        bench.report(
            "pipelines", "a step, over a direct call to the backend", added, "ms", at_most=2
        )
        ratio = await seconds(corral.url, "fan", 9) / await seconds(fleet.urls[1], "slow", 5)
        bench.report("pipelines", "independent steps, over the slowest", ratio, "x", at_most=1.05)
