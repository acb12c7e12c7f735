"""What a token costs when an OpenAI-compatible server answers on Ollama's own route."""

from operator import truediv
from statistics import median

from bench.balancers import Balancer
from bench.harness import Bench, scratch
from bench.workloads.cost import per_token
from simulator.processes import CorralProcess, SimulatedFleet
from simulator.spec import Spec

_ROUNDS, _STREAMS = 5, 100
_KINDS = {"relayed": "ollama", "translated": "openai"}


async def _cost(kind: str) -> float:
    async with scratch() as (folder, stack):
        spec = Spec(slots=10, tokens_per_second=50, answer_tokens=10**5)
        stack.callback((fleet := SimulatedFleet([spec] * 20)).kill)
        backends = [{"url": url, "kind": kind, "slots": 10} for url in fleet.urls]
        stack.callback((corral := CorralProcess(folder, {"backends": backends})).kill)
        return (await per_token(Balancer(corral.url, corral, fleet.urls), _STREAMS))[0]


async def run(bench: Bench) -> None:
    costs: dict[str, list[float]] = {name: [] for name in _KINDS}
    for name, kind in [*_KINDS.items()] * _ROUNDS:
        costs[name].append(await _cost(kind))
    for name, rounds in costs.items():
        bench.report("translation", name, median(rounds), "us CPU a token")
    ratio = median(map(truediv, costs["translated"], costs["relayed"]))
    bench.report("translation", "translated over relayed", ratio, "x")
