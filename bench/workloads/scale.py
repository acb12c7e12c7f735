"""Does a request cost more when the queue is long, or the fleet is large?"""

from random import Random

from bench.balancers import CORRALS
from bench.harness import Bench, in_front
from bench.workloads.cost import per_request
from simulator.spec import Spec


async def run(bench: Bench) -> None:
    random = Random(bench.seed)
    for corral in CORRALS:
        costs = []
        for queued in (1000, 10_000):
            async with in_front(corral, [Spec(answer_tokens=1)] * 4) as balancer:
                costs.append(await per_request(balancer, queued, warm_up=2 + queued / 1000))
            bench.report("scale, queue", f"{corral}, {queued} queued", costs[-1], "us CPU each")
        bench.report("scale, queue", corral, costs[1] / costs[0], "x", at_most=1.5)

        costs = []
        for backends, model_count in ((20, 50), (200, 500)):
            models = [f"model-{number}" for number in range(model_count)]
            specs = [
                Spec(random.sample(models, model_count // 5), answer_tokens=1)
                for _ in range(backends)
            ]
            held = sorted({model for spec in specs for model in spec.models})
            async with in_front(corral, specs) as balancer:
                costs.append(await per_request(balancer, 32, held, warm_up=4))
            bench.report("scale, fleet", f"{corral}, {backends} backends", costs[-1], "us CPU each")
        bench.report("scale, fleet", corral, costs[1] / costs[0], "x", at_most=3)
