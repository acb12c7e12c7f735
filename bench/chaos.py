"""`make chaos`: mixed requests while backends die, freeze and fail, and clients hang up.

It runs real processes: two replicas with every feature on, and their store.
"""

import argparse
import asyncio
import json
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress
from random import Random
from typing import Any

import aiohttp
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from bench.harness import scratch
from bench.traffic import client
from simulator.answers import CHATTING, GENERATING, Answer, body_for
from simulator.language import CALL_A_TOOL, answer_to, embed
from simulator.processes import CorralProcess, SimulatedFleet, find_program, free_port
from simulator.spec import NEW, OLD, Spec
from simulator.valkey import Valkey

_CLIENTS = 40
_MODELS = ("m", "open", "think", "think-open")
_VERSIONS = (OLD, NEW)
"""Answers and vectors keep to one build, so each has a machine that fails only with the fleet."""
_OUTAGE_EVERY = 10
_KEY = {"X-Api-Key": "chaos"}
_FEATURES = {
    "clients": [{"name": "chaos", "key": "chaos", "admin": True, "tokens_per_day": 10**9}],
    "timeouts": {"heartbeat": "200ms"},
    "aliases": {"alias": {"target": "m", "options": {"temperature": 0}, "keep_alive": "1h"}},
    "pipelines": {"pipeline": {"steps": [{"name": "only", "model": "open"}]}},
}
_COUNTED = ("retries", "continuations", "preemptions", "hedges", "split_calls")
_EXCUSES = {
    "a tool call was delivered": "an answer that has a tool call",
    "text with tools, on a template that closes the answer": "with tools, this model's template",
    "JSON for format had begun": "with format cannot be continued",
    "the finish reason was delivered": "its finish reason already",
    "one token kept repeating": "kept repeating one token",
}
"""The streams that docs/faults.md says cannot be continued, and the error of each."""
_FAULTS: dict[str, dict[str, object]] = {
    "unexplained errors": {"refusal": [500, "something new"]},
    "out of memory": {"refusal": [500, "model requires more system memory than is available"]},
    "busy": {"refusal": [503, "server busy, please try again."]},
    "cut connections": {"sabotage": ["cut", 4, 5]},
    "cut answers": {"sabotage": ["cut", 9, 5]},
    "hung runners": {"sabotage": ["stall", 0, 3]},
}
# One machine only: Corral gives up on a request that spoils two runners, by design.
_CRASHES: dict[str, dict[str, object]] = {
    "runner crashes": {"sabotage": ["crash", 4, 5]},
    "silent endings": {"sabotage": ["end", 4, 5]},
    "garbage": {"sabotage": ["garbage", 0, 5]},
}


class Machine:
    def __init__(self, version: str) -> None:
        self._spec = Spec(
            [*_MODELS, "embed"],
            slots=8,
            tokens_per_second=200,
            max_loaded=9,
            version=version,
            port=free_port(),
        )
        self.lock = asyncio.Lock()
        self.process = SimulatedFleet([self._spec])
        self.url = self.process.urls[0]

    async def suffer(self, fault: str, seconds: float) -> None:
        if fault == "killed":
            self.process.kill()
            await asyncio.sleep(seconds)
            self.process = await asyncio.to_thread(SimulatedFleet, [self._spec])
        elif fault.startswith("frozen"):
            self.process.signal(signal.SIGSTOP)
            await asyncio.sleep(seconds + 11 * (fault == "frozen for long"))
            self.process.signal(signal.SIGCONT)
        else:
            async with client(self.url) as session:
                (await session.post("/simulator/fault", json=(_FAULTS | _CRASHES)[fault])).close()
                await asyncio.sleep(seconds)
                (await session.post("/simulator/fault", json={})).close()


class Chaos:
    def __init__(self, seed: int, corrals: list[CorralProcess]):
        self._seed = seed
        self._corrals = corrals
        self._asked = 0
        self._next_faults: dict[int, list[str]] = {}
        self.tally: Counter[str] = Counter()
        self.wrongs: list[str] = []

    async def run(self, requests: int, machines: list[Machine]) -> None:
        numbers = iter(range(self._asked, self._asked + requests))
        self._asked += requests

        async def keep_asking() -> None:
            for number in numbers:
                await self._ask(sessions[number % len(sessions)], number)

        async with AsyncExitStack() as stack:
            sessions = [await stack.enter_async_context(client(e.url)) for e in self._corrals]
            traffic = asyncio.gather(*(keep_asking() for _ in range(_CLIENTS)))
            tormented = enumerate(machines[len(_VERSIONS) :])
            torments = (self._torment(*each, traffic) for each in tormented)
            await asyncio.gather(traffic, self._cut_the_power(machines, traffic), *torments)

    async def settle(self) -> tuple[float, int]:
        """Checks that nothing is still held. Returns resident megabytes and open descriptors."""
        await asyncio.sleep(1.5)
        for corral in self._corrals:
            status = json.loads(await _get(corral, "/corral/status"))
            if status["queued"] or any(backend["in_flight"] for backend in status["backends"]):
                self.wrongs.append(f"counts are not zero when idle: {status['backends']}")
        processes = [psutil.Process(each.popen.pid) for each in self._corrals]
        return max(e.memory_info().rss for e in processes) / 1e6, max(
            e.num_fds() for e in processes
        )

    async def _torment(
        self, index: int, machine: Machine, traffic: asyncio.Future[list[None]]
    ) -> None:
        random = Random(f"{self._seed} {index} {self._asked}")
        kinds = ["frozen", "frozen for long", *_FAULTS, *(_CRASHES if index else ())]
        while not traffic.done():
            if not self._next_faults.get(index):
                # A restart after each fault ends the ejection, so that the next one is felt.
                shuffled = random.sample(kinds, len(kinds))
                self._next_faults[index] = [each for kind in shuffled for each in (kind, "killed")]
            await asyncio.sleep(random.uniform(1, 2.5))
            self.tally[f"fault: {(fault := self._next_faults[index].pop())}"] += 1
            async with machine.lock:
                await machine.suffer(fault, random.uniform(0.2, 0.8))
        async with machine.lock:
            await machine.suffer("killed", 0)  # so that the next part starts with no fault

    async def _cut_the_power(
        self, machines: list[Machine], traffic: asyncio.Future[list[None]]
    ) -> None:
        while not (await asyncio.wait([traffic], timeout=_OUTAGE_EVERY))[0]:
            async with AsyncExitStack() as locks:
                for machine in machines:
                    await locks.enter_async_context(machine.lock)
                self.tally["fault: the whole fleet restarts"] += 1
                await asyncio.gather(*(machine.suffer("killed", 1) for machine in machines))

    async def _ask(self, session: aiohttp.ClientSession, number: int) -> None:
        random, text = Random(f"{self._seed} {number}"), f"request {number}"
        path, extra = random.choice([*GENERATING, "/api/embed"]), dict[str, Any]()
        if path not in ("/api/generate", "/v1/completions", "/api/embed") and random.random() < 0.2:
            text += f": {CALL_A_TOOL}"
            extra["tools"] = [{"type": "function", "name": "f", "function": {"name": "f"}}]
        elif path == "/api/chat" and random.random() < 0.2:
            extra["format"] = "json"
        model = random.choice([*_MODELS, "alias"])
        headers = _KEY | ({"X-Corral-Priority": "low"} if random.random() < 0.2 else {})
        if path in CHATTING and not extra and random.random() < 0.1:
            model = "pipeline"
        if path in CHATTING and not extra and random.random() < 0.1:
            headers["X-Corral-Conversation"] = text
        body = body_for(path, text, model, random.random() < 0.7) | extra
        texts = [f"{text}.{index}" for index in range(random.choice([1, 1, 1, 40]))]
        if path == "/api/embed":
            body = {"model": "embed", "input": texts}

        patience, raw = random.uniform(0, 0.2) if random.random() < 0.1 else None, None
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(patience),
                session.post(path, json=body, headers=headers) as response,
            ):
                raw = await response.read()
        if raw is None:
            self.tally["hung up"] += 1
            return
        if path == "/api/embed":
            is_exact, excuse = json.loads(raw).get("embeddings") == [*map(embed, texts)], None
        else:
            answer, expected = Answer(raw), answer_to(text)
            calls = ["f"] * ("tools" in extra)
            is_exact = answer.is_complete and (answer.text, answer.calls) == (expected, calls)
            is_sound = expected.startswith(answer.text.rstrip("G")) and answer.calls in ([], calls)
            error = (answer.error or "") * (response.status == 200 and is_sound)
            excuse = next((name for name, words in _EXCUSES.items() if words in error), None)
        if is_exact or excuse:
            self.tally[f"error: {excuse}" if excuse else "exact answers"] += 1
        else:
            self.wrongs.append(f"{text} on {path}: {response.status} {raw[-300:]!r}")


async def _get(corral: CorralProcess, path: str) -> str:
    async with client(corral.url) as session, session.get(path, headers=_KEY) as response:
        return await response.text()


async def main(requests: int, seed: int) -> list[str]:
    """Returns what went wrong."""
    async with scratch() as (folder, stack):
        versions = Random(seed).sample(_VERSIONS, len(_VERSIONS))
        machines = [Machine(version) for version in versions * 2]
        for machine in machines:
            stack.callback(lambda machine=machine: machine.process.kill())  # type: ignore[misc]
        if (binary := find_program("valkey-server", "redis-server")) is None:
            return ["it needs valkey-server or redis-server"]
        stack.callback((store := Valkey(binary, folder)).kill)
        settings = _FEATURES | {
            "backends": [m.url for m in machines],
            "cluster": {"url": store.url},
        }
        corrals = []
        for strategy in ("least-inflight", "fastest"):
            corrals.append(CorralProcess(folder, settings | {"routing": {"strategy": strategy}}))
            stack.callback(corrals[-1].kill)
        chaos, footprints = Chaos(seed, corrals), []
        for share in (requests // 4, requests - requests // 4):
            await chaos.run(share, machines)
            footprints.append(await chaos.settle())
        for corral in corrals:
            for family in text_string_to_metric_families(await _get(corral, "/metrics")):
                if (name := family.name.removeprefix("corral_")) in _COUNTED:
                    chaos.tally[name] += int(sum(each.value for each in family.samples))
            if traceback := corral.log.read_text().partition("Traceback")[2]:
                chaos.wrongs.append(f"the log has a traceback: {traceback[:2000]}")

    for name, count in sorted(chaos.tally.items()):
        print(f"{count:7,} {name}")
    (early_size, early_files), (size, files) = footprints
    print(
        f"after a quarter and at the end: {early_size:.0f} and {size:.0f} MB resident,"
        f" {early_files} and {files} descriptors open"
    )
    if size > early_size * 1.1 or files > early_files + _CLIENTS:  # idle connections are pooled
        chaos.wrongs.append("memory or open sockets grew")
    if not chaos.tally["retries"] + chaos.tally["continuations"]:
        chaos.wrongs.append("no fault was felt, so the run shows nothing")
    return chaos.wrongs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.chaos")
    parser.add_argument("--requests", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    wrongs = uvloop.run(main(arguments.requests, arguments.seed))
    print(*wrongs[:20], f"{len(wrongs)} wrong", sep="\n")
    sys.exit(bool(wrongs))
