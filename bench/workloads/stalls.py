"""Long reports, and floods of agents' requests. Does one caller's work hold up every stream?"""

import asyncio
import json
import time
from pathlib import Path
from typing import Any

import aiohttp

from app.access.keys import StoredKey
from app.settings.fields import hash_key
from app.settings.schema import ClientSettings, Limits
from app.storage.sqlite import SqliteState
from app.storage.state import Spender, UsageKey
from bench.harness import Bench, scratch
from bench.pauses import Work, beside_a_stream, sending
from simulator.spec import Spec

_BOUND = 0.3
_LOCAL = {"name": "local", "networks": ["127.0.0.1"], "admin": True}
_ALIASES = {"coder": {"target": "m", "options": {"num_ctx": 10**6}}}
_CODE = 'def handle(request):\n    if request.body is null_body:\n        return "naïve"\n' * 8


def agent_request(path: str, model: str, kilobytes: int = 555) -> dict[str, Any]:
    """A coding agent's turn: forty tools, and a long history of calls and their results."""
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(12)}}
    tools: list[dict[str, Any]] = []
    for number in range(40):
        tool = {"name": f"tool{number}", "description": "Does a thing. " * 50}
        function = {"type": "function", "function": tool | {"parameters": schema}}
        tools.append(tool | {"input_schema": schema} if path == "/v1/messages" else function)
    body = {"model": model, "stream": True, "max_tokens": 99, "tools": tools}
    turn = _tool_turn(path)
    turns = (kilobytes * 1000 - len(json.dumps(body))) // len(json.dumps(turn))
    return body | {"messages": [*turn * turns, {"role": "user", "content": "Go on"}]}


def _tool_turn(path: str) -> list[dict[str, Any]]:
    arguments = {"p0": "app/main.py"}
    if path == "/v1/messages":
        use = {"type": "tool_use", "id": "c", "name": "tool0", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": "c", "content": _CODE}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    spelled = arguments if path == "/api/chat" else json.dumps(arguments)
    call = {"id": "c", "function": {"name": "tool0", "arguments": spelled}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": _CODE},
    ]


async def _fill(path: Path, keys: int, users: int, rows: int) -> None:
    store, hour, limits = SqliteState(path), int(time.time() // 3600), Limits(tokens_per_day=10**6)
    for name in (f"key-{number}" for number in range(keys + 1)):
        client = ClientSettings(
            name=name,
            key_sha256=hash_key(name),
            tokens_per_day=10**9,
            user_header="x-user",
            per_user=limits,
        )
        await store.put("keys", name, StoredKey(client, time.time(), None).document())
    people = [(f"key-{number % keys}", f"user-{number}@lab.example") for number in range(users)]
    usage = {
        UsageKey(hour - 24 * (n % 399), *people[n // 399 % users], "model:latest", "gpu-1"): (
            1,
            9,
            9,
            0,
        )
        for n in range(rows)
    }
    await store.add_usage("", usage, {Spender(hour // 24, *each): 500 for each in people})
    await store.close()


async def _reports(bench: Bench, scale: int) -> None:
    async def quotas(session: aiohttp.ClientSession) -> None:
        for path in ("/corral/quotas", "/corral/keys") * 2:
            async with session.get(path, raise_for_status=True) as reply:
                await reply.read()

    async def usage(session: aiohttp.ClientSession) -> None:
        async def report() -> None:
            began = time.monotonic()
            async with session.get("/corral/usage?since=400d&by=user,model,backend,day") as reply:
                await reply.read()
            outcome = {200: "the report", 400: "its refusal"}[reply.status]
            bench.report(workload, outcome, time.monotonic() - began, "s")

        reporting = asyncio.create_task(report())
        await asyncio.sleep(0.1)
        began = time.monotonic()
        (await session.delete("/corral/keys/key-0", raise_for_status=True)).close()
        bench.report(workload, "a revocation meanwhile", time.monotonic() - began, "s", _BOUND)
        await reporting

    async with scratch() as (folder, _):
        await _fill(path := folder / "state.db", 1000 * scale, 10_000 * scale, 192_000 * scale)
        settings = {"state": {"path": str(path)}, "clients": [_LOCAL]}
        for workload, work in (
            (f"stalls, {10_000 * scale:,} quotas", quotas),
            (f"stalls, {192_000 * scale:,} rows", usage),
        ):
            impact = await beside_a_stream(work, settings, Spec())
            bench.report(workload, "worst pause of a stream", impact.worst_pause, "s", _BOUND)
            bench.report(workload, "peak memory", impact.peak_megabytes, "MB")


def _flood(count: int, path: str, model: str, kilobytes: int = 555) -> Work:
    send = sending(json.dumps(agent_request(path, model, kilobytes)).encode(), path)

    async def flood(session: aiohttp.ClientSession) -> None:
        await asyncio.gather(*(send(session) for _ in range(count)))

    return flood


async def _agents(bench: Bench) -> None:
    cpu = {}
    for count, kilobytes, path, model in (
        (32, 555, "/v1/messages", "coder"),
        (32, 5550, "/v1/messages", "coder"),
        (320, 555, "/v1/messages", "coder"),
        (320, 555, "/api/chat", "m"),
    ):
        work = _flood(count, path, model, kilobytes)
        impact = await beside_a_stream(work, {"aliases": _ALIASES}, Spec(slots=4, context=10**6))
        workload, cpu[model] = f"stalls, {count} of {kilobytes} KB", impact.cpu_seconds
        route = f"{path}{' by an alias' * (model == 'coder')}"
        bench.report(workload, f"{route}: worst pause", impact.worst_pause, "s", _BOUND)
        bench.report(workload, f"{route}: CPU for each", 1000 * cpu[model] / count, "ms")
    bench.report("stalls", "CPU by an alias over /api/chat", cpu["coder"] / cpu["m"], "x", 1.5)


async def _queued(bench: Bench, count: int) -> None:
    raw, refused = json.dumps(agent_request("/api/chat", "m")).encode(), []

    async def queue(session: aiohttp.ClientSession) -> None:
        async def send() -> None:
            async with session.post("/api/chat", data=raw) as reply:
                await reply.read()
            refused.append(reply.headers["x-corral-error"])

        async def accounted_for() -> int:
            async with session.get("/corral/status") as reply:
                status = await reply.json()
            return int(status["queued"] + status["backends"][1]["in_flight"] + len(refused))

        refused.clear()
        requests = []
        for _ in range(count):
            requests.append(asyncio.create_task(send()))
            await asyncio.sleep(0)
        while await accounted_for() < count:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await asyncio.sleep(2.5)
        for each in requests:
            each.cancel()

    workload, stuck, megabytes = f"stalls, {count:,} queued", Spec(load_seconds=3600), []
    for heartbeat in (None, "1s"):
        impact = await beside_a_stream(queue, {"timeouts": {"heartbeat": heartbeat}}, stuck)
        megabytes.append(impact.peak_megabytes)
        subject = "with a heartbeat" if heartbeat else "with none"
        bench.report(workload, f"{subject}: worst pause", impact.worst_pause, "s", _BOUND)
        bench.report(
            workload, f"{subject}: peak memory, {len(refused)} refused", megabytes[-1], "MB"
        )
    idle = (await beside_a_stream(lambda _: asyncio.sleep(0), {}, stuck)).peak_megabytes
    added = (megabytes[1] - idle) / (megabytes[0] - idle)
    bench.report(workload, "their memory with a heartbeat", added, "x", 1.2)


async def run(bench: Bench) -> None:
    for scale in (1, 10):
        await _reports(bench, scale)
    await _agents(bench)
    for count in (300, 3000):
        await _queued(bench, count)
