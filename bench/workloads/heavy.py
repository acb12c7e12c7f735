"""Large bodies and slow templates. How long does a running stream pause, and what does it take?"""

import asyncio
import json
from typing import Any

import aiohttp

from bench.harness import Bench
from bench.pauses import Impact, Work, beside_a_stream, sending
from bench.traffic import said
from simulator.spec import Spec

_QUADRATIC = "{% for a in input.split() %}{% for b in input.split() %}{% endfor %}{% endfor %}"
_SETTINGS = {
    "aliases": {"alias": "m"},
    "limits": {"max_buffered": "100MiB"},
    "pipelines": {
        "each": {
            "steps": [{"name": "s", "model": "m", "for_each": "range(64)", "prompt": "{{ input }}"}]
        },
        "slow": {"timeout": "1s", "steps": [{"name": "s", "model": "m", "prompt": _QUADRATIC}]},
    },
}


def _sending(body: dict[str, Any], status: int = 200) -> Work:
    return sending(json.dumps(body, ensure_ascii=False).encode(), status=status)


def _with_image(model: str, megabytes: int) -> Work:
    question = {**said("What is this? \N{THINKING FACE}"), "images": ["A" * megabytes * 10**6]}
    return _sending({"model": model, "messages": [question]})


async def _measure(work: Work) -> Impact:
    return await beside_a_stream(work, _SETTINGS, Spec(slots=4))


async def _backlog(session: aiohttp.ClientSession, contexts: list[int]) -> None:
    bodies = (
        {"model": "m", "messages": [said("Hi")], "options": {"num_ctx": each}} for each in contexts
    )
    await asyncio.gather(*(_sending(body)(session) for body in bodies))


async def run(bench: Bench) -> None:
    for name, work, most_memory in (
        ("a 6 MB image, by an alias", _with_image("alias", 6), 0),
        ("a 60 MB image, by an alias", _with_image("alias", 60), 300),
        ("a 20 MB image to 64 items", _with_image("each", 20), 200),
        (
            "a quadratic template",
            _sending({"model": "slow", "messages": [said("word " * 186_000)]}, 504),
            0,
        ),
    ):
        pause, megabytes, seconds = await _measure(work)
        bench.report(f"heavy, {name}", "worst pause of a stream", pause, "s", at_most=0.3)
        bench.report(f"heavy, {name}", "peak memory", megabytes, "MB", at_most=most_memory)
        bench.report(f"heavy, {name}", "CPU", seconds, "s")
    *_, alike = await _measure(lambda session: _backlog(session, [2048] * 2000))
    *_, unlike = await _measure(lambda session: _backlog(session, [*range(2048, 4048)]))
    bench.report(
        "heavy, 2,000 queued", "CPU with each its own num_ctx", unlike / alike, "x", at_most=2
    )
