"""Holds the machine model to two real Ollamas: fitted on one trace, and run on another."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import linear_regression, mean
from typing import NamedTuple

import aiohttp

from bench.balancers import DEFAULT_CORRAL, start_balancer, tool
from bench.harness import Bench, scratch
from bench.traffic import Timed, client, post, said
from replay.corral import Corral
from replay.rows import CHAT
from replay.traffic import Ask, Traces
from simulator.real import RealOllama
from simulator.timing import Hardware, Text, TimedMachine

_FITTED_ON, _RUN_ON = 16, 50
"""Requests, in each round."""
_ROUNDS = 3
"""Each is fitted anew, since a shared machine's speed drifts by more than the target."""
_DIVISOR = 8
"""Of prompts and answers, since each server has one core."""
_UTILISATION = 0.6
_WORDS = ("road", "blue", "city", "light", "tree", "river", "house", "dog", "runs", "sleeps")


class Answer(NamedTuple):
    timed: Timed
    prompt_tokens: int
    tokens: int


async def calibrate(folder: Path, bench: Bench) -> None:
    random = Random(bench.seed)
    traces = Traces(folder, random)
    completions, chats = traces.chats(0.01, CHAT, "code"), traces.chats(0.01, CHAT)
    async with scratch() as (home, stack):
        urls = []
        for core in (0, 1):
            (own := home / f"ollama-{core}").mkdir()
            stack.callback((server := RealOllama(tool("ollama"), own, core=core)).kill)
            urls.append(server.stock(smol="smol").start().url)
        balancer = start_balancer(DEFAULT_CORRAL, dict.fromkeys(urls, 1), home)
        stack.callback(balancer.process.kill)
        means: dict[str, list[tuple[float, float]]] = {"/api/chat": [], "/v1/chat/completions": []}
        for path in [*means] * _ROUNDS:
            fleet = await asyncio.gather(*(_fit(e, completions[:_FITTED_ON], random) for e in urls))
            asks = _paced(chats[len(means[path]) * _RUN_ON :][:_RUN_ON], fleet[0])
            async with client(balancer.url) as session:
                answers = await asyncio.gather(*(_ask(session, path, e, random) for e in asks))
            modelled = _modelled(fleet, asks, answers, has_timings=path == "/api/chat")
            means[path].append((mean(each.timed.seconds for each in answers), modelled))
    for path, rounds in means.items():
        real, modelled = map(mean, zip(*rounds, strict=True))
        errors = ", ".join(f"{model / seen - 1:+.0%}" for seen, model in rounds)
        bench.report(path, "real, mean answer", real, "s")
        bench.report(path, "modelled, mean answer", modelled, "s")
        bench.report(path, f"error (by round: {errors})", abs(modelled / real - 1), "", 0.15)


async def _fit(url: str, asks: Sequence[Ask], random: Random) -> Hardware:
    async with client(url) as session:
        answers = [await _ask(session, "/api/chat", replace(e, at=0), random) for e in asks]
    del answers[0]  # it loaded the model
    writing = [(e.timed.seconds - e.timed.first_token) / (e.tokens - 1) for e in answers]
    growth, per_token = linear_regression([each.prompt_tokens for each in answers], writing)
    machine = Hardware("real", 32, 1 / per_token, 1, loads=1e6, twice_as_slow_at=per_token / growth)
    reading = sum(each.timed.first_token for each in answers) - sum(writing)
    work = sum(TimedMachine(machine).reading_time(CHAT, 0, each.prompt_tokens) for each in answers)
    return machine._replace(reads=work / reading)


def _paced(asks: Sequence[Ask], machine: Hardware) -> list[Ask]:
    """The trace's own bursts and lulls, at a pace that makes some requests wait."""
    work = sum(e.text.tokens / machine.reads + e.answer_tokens / machine.writes for e in asks)
    pace = work / _DIVISOR / 2 / _UTILISATION / (asks[-1].at - asks[0].at)
    return [replace(each, at=(each.at - asks[0].at) * pace) for each in asks]


async def _ask(session: aiohttp.ClientSession, path: str, ask: Ask, random: Random) -> Answer:
    words = " ".join(random.choices(_WORDS, k=ask.text.tokens // _DIVISOR))
    tokens = max(ask.answer_tokens // _DIVISOR, 8)
    body = {
        "model": "smol",
        "messages": [said(f"{words}. Write a very long story about these.")],
        "stream": True,
    }
    await asyncio.sleep(ask.at)
    if path == "/api/chat":
        timed = await post(session, path, body | {"options": {"num_predict": tokens}})
        last = json.loads(timed.body.splitlines()[-1])
        return Answer(timed, last["prompt_eval_count"], last["eval_count"])
    body |= {"max_tokens": tokens, "stream_options": {"include_usage": True}}
    timed = await post(session, path, body)
    usage = json.loads(timed.body.split(b"data: ")[-2])["usage"]
    return Answer(timed, usage["prompt_tokens"], usage["completion_tokens"])


def _modelled(
    fleet: Sequence[Hardware], asks: Sequence[Ask], answers: Sequence[Answer], has_timings: bool
) -> float:
    """It is given the lengths that the real servers counted, and none of their times."""
    same = [
        replace(ask, text=Text(each.prompt_tokens, ask.text.blocks), answer_tokens=each.tokens)
        for ask, each in zip(asks, answers, strict=True)
    ]
    calls = Corral(fleet, same, strategy="least-inflight", has_timings=has_timings).run()
    return mean(each.ended - each.arrived for each in calls)
