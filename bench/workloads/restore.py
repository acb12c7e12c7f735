"""A long conversation's next turn on a real llama.cpp server that has just been restarted."""

import asyncio
from random import Random
from statistics import mean

from bench.balancers import tool
from bench.harness import Bench, scratch
from bench.traffic import Timed, client, post, said
from simulator.processes import CorralProcess
from simulator.real import RealLlamaCpp, model_store, one_slot

_WORDS = ("road", "blue", "city", "light", "tree", "river", "house", "dog", "runs", "sleeps")
_SET_UPS = {"real restore": [], "real restore, no flash attention": ["--flash-attn", "off"]}


async def _turns(opening: str, flags: list[str]) -> dict[str, list[Timed]]:
    """A cold turn is one whose file has been deleted."""
    async with scratch() as (folder, stack):
        binary, store = tool("llama-server"), model_store(tool("ollama"))
        server = RealLlamaCpp(binary, *one_slot(store, "smol"), "--slot-save-path", folder, *flags)
        stack.callback(server.start().kill)
        stack.callback((corral := CorralProcess(folder, {"backends": [server.url]})).kill)
        session = await stack.enter_async_context(client(corral.url))

        async def turn(conversation: str, text: str) -> Timed:
            options = {"num_predict": 16, "temperature": 0}
            body = {"model": "smol", "messages": [said(text)], "options": options}
            headers = {"X-Corral-Conversation": conversation}
            return await post(session, "/api/chat", body, headers=headers)

        await turn("long", opening)
        turns: dict[str, list[Timed]] = {"cold": [], "restored": []}
        for kind in ("restored", "cold", "restored"):
            await turn("other", "Hello")  # for which the long one is saved
            server.kill()
            for file in folder.glob("*.bin") if kind == "cold" else ():
                file.unlink()
            server.start()
            await asyncio.sleep(3)  # until a probe has passed
            turns[kind].append(await turn("long", "Write a very long story about them."))
        return turns


async def run(bench: Bench) -> None:
    opening = " ".join(Random(bench.seed).choices(_WORDS, k=1060))
    for workload, flags in _SET_UPS.items():
        prompt = {}
        for kind, turns in (await _turns(opening, flags)).items():
            prompt[kind] = mean(each.prompt_seconds for each in turns)
            first_token = mean(each.first_token for each in turns)
            bench.report(workload, f"a {kind} turn's prompt", prompt[kind], "s")
            bench.report(workload, f"a {kind} turn's first token", first_token, "s")
            bench.report(workload, f"a {kind} turn", mean(each.seconds for each in turns), "s")
        ratio = prompt["cold"] / prompt["restored"]
        bench.report(workload, "the prompt's time, cold over restored", ratio, "x", at_least=4)
