"""`make chaos`: mixed requests while backends die, freeze and fail, and clients hang up."""

import argparse
import asyncio
import signal
import sys
from collections import Counter
from contextlib import suppress
from random import Random

import aiohttp
import psutil
import uvloop

from bench.harness import scratch
from bench.traffic import client
from simulator.answers import CHATTING, GENERATING, Answer, body_for
from simulator.language import answer_to, embed
from simulator.processes import CorralProcess, SimulatedFleet, free_port
from simulator.spec import Spec

_CLIENTS = 40
_FAULTS: dict[str, dict[str, object]] = {
    "unexplained errors": {"refusal": [500, "something new"]},
    "out of memory": {"refusal": [500, "model requires more system memory than is available"]},
    "busy": {"refusal": [503, "server busy, please try again."]},
    "cut connections": {"sabotage": ["cut", 4, 5]},
}
# One machine only: Corral gives up on a request that kills two runners, by design.
_CRASHES: dict[str, dict[str, object]] = {
    "runner crashes": {"sabotage": ["crash", 4, 5]},
    "silent endings": {"sabotage": ["end", 4, 5]},
}


class Machine:
    def __init__(self) -> None:
        self._spec = Spec(["m", "embed"], slots=8, tokens_per_second=150, port=free_port())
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
                await session.post("/simulator/fault", json=(_FAULTS | _CRASHES)[fault])
                await asyncio.sleep(seconds)
                await session.post("/simulator/fault", json={})


class Chaos:
    def __init__(self, seed: int, corral: CorralProcess):
        self._seed = seed
        self._corral = corral
        self._asked = 0
        self._next_faults: dict[int, list[str]] = {}
        self.tally: Counter[str] = Counter()
        self.wrongs: list[str] = []

    async def run(self, requests: int, victims: list[Machine]) -> None:
        numbers = iter(range(self._asked, self._asked + requests))
        self._asked += requests

        async def keep_asking() -> None:
            for number in numbers:
                await self._ask(session, number)

        async with client(self._corral.url) as session:
            traffic = asyncio.gather(*(keep_asking() for _ in range(_CLIENTS)))
            await asyncio.gather(
                traffic, *(self._torment(*each, traffic) for each in enumerate(victims))
            )

    async def settle(self) -> tuple[float, int]:
        """Checks that nothing is still held. Returns resident megabytes and open descriptors."""
        await asyncio.sleep(1.5)
        async with client(self._corral.url) as session, session.get("/corral/status") as response:
            status = await response.json()
        if status["queued"] or any(backend["in_flight"] for backend in status["backends"]):
            self.wrongs.append(f"counts are not zero when idle: {status['backends']}")
        process = psutil.Process(self._corral.popen.pid)
        return process.memory_info().rss / 1e6, process.num_fds()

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
            await machine.suffer(fault, random.uniform(0.2, 0.8))

    async def _ask(self, session: aiohttp.ClientSession, number: int) -> None:
        random, text = Random(f"{self._seed} {number}"), f"request {number}"
        path, streams = (
            random.choice([*CHATTING, *GENERATING, "/api/embed"]),
            random.random() < 0.7,
        )
        extra = {"tools": [{"type": "function"}]} if random.random() < 0.1 else {}
        body = body_for(path, text, stream=streams) | extra
        if path == "/api/embed":
            body = {"model": "embed", "input": text}

        patience, raw = random.uniform(0, 0.2) if random.random() < 0.1 else None, None
        with suppress(TimeoutError):
            async with asyncio.timeout(patience), session.post(path, json=body) as response:
                raw = await response.read()
        if raw is None:
            self.tally["hung up"] += 1
            return
        if path == "/api/embed":
            is_exact, may_fail = (await response.json()).get("embeddings") == [embed(text)], False
        else:
            answer = Answer(raw)
            is_exact = answer.is_complete and answer.text == answer_to(text)
            was_cut = bool(answer.error) and response.status == 200
            is_unsafe = bool(extra) or path not in CHATTING
            may_fail = was_cut and is_unsafe and answer_to(text).startswith(answer.text)
        if is_exact or may_fail:
            self.tally[
                "exact answers" if is_exact else "errors on streams that may not continue"
            ] += 1
        else:
            self.wrongs.append(f"{text} on {path}: {response.status} {raw[-300:]!r}")


async def main(requests: int, seed: int) -> list[str]:
    """Returns what went wrong."""
    async with scratch() as (folder, stack):
        machines = [Machine() for _ in range(3)]
        for machine in machines:
            stack.callback(lambda machine=machine: machine.process.kill())  # type: ignore[misc]
        stack.callback(
            (corral := CorralProcess(folder, {"backends": [m.url for m in machines]})).kill
        )
        chaos, footprints = Chaos(seed, corral), []
        for share in (requests // 4, requests - requests // 4):
            await chaos.run(share, victims=machines[1:])
            footprints.append(await chaos.settle())
        async with client(corral.url) as session, session.get("/metrics") as response:
            for line in (await response.text()).splitlines():
                if line.startswith(("corral_retries_total", "corral_continuations_total")):
                    chaos.tally[line.split("_")[1]] += int(float(line.split()[-1]))
        if "Traceback" in corral.log.read_text():
            chaos.wrongs.append(
                "the log has a traceback: "
                + corral.log.read_text().partition("Traceback")[2][:2000]
            )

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
