"""The proxy's own CPU time for each request and each token."""

import asyncio
import json
from collections.abc import Sequence
from operator import truediv
from statistics import median
from subprocess import DEVNULL

from yarl import URL

from bench.balancers import DEFAULT_CORRAL, Balancer, tool
from bench.harness import Bench, in_front, scratch
from bench.traffic import client
from simulator.processes import Process
from simulator.spec import Spec

_ROUNDS = 9
"""Contenders take turns, and are compared within a round: a shared machine's speed drifts."""
_WINDOWS, _WINDOW = 3, 1.0
_SCRIPT = """
local models = {%s}
request = function()
  local body = '{"model": "' .. models[math.random(#models)] .. '", "stream": false, '
    .. '"messages": [{"role": "user", "content": "Hello"}]}'
  return wrk.format("POST", "/api/chat", {["Content-Type"] = "application/json"}, body)
end
"""


async def per_request(
    balancer: Balancer, connections: int, models: Sequence[str] = ("m",), warm_up: float = 1
) -> float:
    """Microseconds of CPU for each request that reached a backend, under wrk."""

    async def served() -> int:
        total = 0
        for url in balancer.backends:
            async with client(url) as session, session.get("/simulator/counts") as response:
                total += (await response.json())["served"]
        return total

    async with scratch() as (folder, stack):
        (script := folder / "chat.lua").write_text(_SCRIPT % ",".join(map(json.dumps, models)))
        options = ["-t1", f"-c{connections}", "-d120s", "--timeout=120s", f"-s{script}"]
        stack.callback(Process([tool("wrk"), *options, balancer.url], stdout=DEVNULL).kill)
        await asyncio.sleep(warm_up)
        costs, count, cpu = [], await served(), balancer.cpu_seconds()
        for _ in range(_WINDOWS):
            await asyncio.sleep(_WINDOW)
            before, count, cpu = (count, cpu), await served(), balancer.cpu_seconds()
            costs.append((cpu - before[1]) / (count - before[0]) * 1e6)
    return median(costs)


class _Reader(asyncio.Protocol):
    """Counts tokens as cheaply as Python can, to leave the cores to the others."""

    tokens = 0

    def data_received(self, data: bytes) -> None:
        self.tokens += data.count(b"}\n")


async def per_token(balancer: Balancer, streams: int) -> tuple[float, float, float]:
    """Microseconds of CPU for each token, tokens a second, and resident megabytes."""
    body = b'{"model": "m", "messages": [{"role": "user", "content": "Hello"}]}'
    head = b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    loop, readers = asyncio.get_running_loop(), []
    async with scratch() as (_, stack):
        for _ in range(streams):
            port = URL(balancer.url).port or 0
            transport, reader = await loop.create_connection(_Reader, "127.0.0.1", port)
            stack.callback(transport.abort)
            transport.write(head + body)
            readers.append(reader)
            await asyncio.sleep(0.002)
        async with asyncio.timeout(300):  # slots are learned one by one, and slowly on a full CPU
            while not all(reader.tokens for reader in readers):  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        await asyncio.sleep(1)

        costs, rates = [], []
        for _ in range(_WINDOWS):
            tokens, cpu = sum(reader.tokens for reader in readers), balancer.cpu_seconds()
            await asyncio.sleep(_WINDOW)
            tokens = sum(reader.tokens for reader in readers) - tokens
            costs.append((balancer.cpu_seconds() - cpu) / tokens * 1e6)
            rates.append(tokens / _WINDOW)
        return median(costs), median(rates), balancer.resident_megabytes()


async def run(bench: Bench) -> None:
    contenders = bench.among(DEFAULT_CORRAL, "bare relay", "nginx")
    costs: dict[str, list[float]] = {name: [] for name in contenders}
    for name in contenders * _ROUNDS:
        async with in_front(name, [Spec(slots=8, answer_tokens=1)] * 4) as balancer:
            costs[name].append(await per_request(balancer, connections=32))
    _report(bench, "cost, requests", costs, "us CPU each", target=2.2)

    for streams in (100, 1000):
        workload, costs = f"cost, {streams} streams", {name: [] for name in contenders}
        specs = [Spec(slots=streams // 10, tokens_per_second=50, answer_tokens=10**5)] * 20
        slowest, largest = 50.0, 0.0
        for name in contenders * _ROUNDS:
            async with in_front(name, specs) as balancer:
                cost, rate, megabytes = await per_token(balancer, streams)
            costs[name].append(cost)
            if name == DEFAULT_CORRAL:
                slowest, largest = min(slowest, rate / streams), max(largest, megabytes)
        _report(bench, workload, costs, "us CPU a token", target=1.3 * (streams == 100))
        bench.report(workload, "Corral, delivered", slowest, "tokens/s a stream")
        bench.report(workload, "Corral, resident", largest, "MB", at_most=120 * (streams == 100))


def _report(
    bench: Bench, workload: str, costs: dict[str, list[float]], unit: str, target: float
) -> None:
    for name, rounds in costs.items():
        bench.report(workload, name, median(rounds), unit)
    ratios = list(map(truediv, costs[DEFAULT_CORRAL], costs["bare relay"]))
    subject = f"Corral over bare relay ({min(ratios):.2f} to {max(ratios):.2f})"
    bench.report(workload, subject, median(ratios), "x", at_most=target)
