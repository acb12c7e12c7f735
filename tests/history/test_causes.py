"""The sentence that names a request's main cause must be true."""

import asyncio

import pytest

from simulator.spec import NEW
from tests.support.fleet import each_generation, line, open_stream

pytestmark = pytest.mark.virtual
PIPELINE = {"p": {"steps": [{"name": "only", "model": "m"}]}}
MINE = {"X-Request-Id": "mine"}


async def mine(corral):
    await asyncio.sleep(2)
    rows = (await corral.get("/corral/requests?id=mine")).json["requests"]
    return next(each for each in rows if not each["step"])


async def test_a_stall_is_not_blamed_on_the_backend_that_finished(fleet):
    a, b = await fleet.pair(tokens_per_second=12, version=NEW)

    async def stall(request):
        await (await open_stream(request)).write(line("w0 "))
        await asyncio.sleep(100)

    a.answer_with(stall, "/api/chat")
    corral = await fleet.corral(a, b.entry(tier=1), timeouts={"stall": "30s"})
    await corral.chat(headers=MINE)
    assert (await mine(corral))["cause"].startswith("lost 30 s when a ")


@pytest.mark.parametrize("ahead", ["m", "p"])
async def test_those_ahead_count_once_and_not_in_another_models_slots(fleet, ahead):
    a = await fleet.backend("m", "embed", tokens_per_second=1)
    corral = await fleet.corral(a.entry(slots=1), pipelines=PIPELINE)
    await corral.post("/api/embed", embed := {"model": "embed", "input": "x"})
    first = asyncio.ensure_future(corral.chat(model=ahead))
    await asyncio.sleep(0.1)
    second = asyncio.ensure_future(corral.chat(headers=MINE, limit=1))
    for _ in range(20):
        await corral.post("/api/embed", embed)
    await asyncio.gather(first, second)
    assert (await mine(corral))["cause"] == "waited 12 s behind 1 request from 127.0.0.1"


@each_generation
async def test_a_wait_behind_someone_who_uses_the_ollama_directly(fleet):
    corral = await fleet.corral(a := await fleet.backend(tokens_per_second=1))
    await corral.chat(limit=1)
    direct = asyncio.ensure_future(fleet.client(a.url).chat())
    await asyncio.sleep(0.1)
    await asyncio.gather(direct, corral.chat(limit=1, headers=MINE))
    assert (await mine(corral))["cause"].startswith("spent 12 s at a beyond its work")


async def test_the_items_of_a_pipeline_wait_together(fleet):
    items = {"name": "each", "model": "m", "for_each": "range(8)", "prompt": "{{ item }}"}
    pipelines = {"p": {"steps": [items, {"name": "last", "model": "m"}]}}
    a = await fleet.backend(tokens_per_second=4)
    corral = await fleet.corral(a.entry(slots=1), pipelines=pipelines)
    await corral.chat(model="p", headers=MINE)
    row = await mine(corral)
    assert (row["queue_seconds"], row["seconds"]) == pytest.approx((7 * 3, 9 * 3), abs=0.5)


@pytest.mark.parametrize(
    ("model", "stream", "cause"),
    [
        ("m", False, "the caller gave up before backend a had answered"),
        ("p", False, "the caller gave up before the fleet had answered"),
        ("m", True, "the caller left before the end; a took"),
    ],
)
async def test_a_caller_who_leaves_during_the_work(fleet, model, stream, cause):
    corral = await fleet.corral(await fleet.backend(tokens_per_second=0.2), pipelines=PIPELINE)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(corral.chat(model=model, stream=stream, headers=MINE), 30)
    assert (await mine(corral))["cause"].startswith(cause)


async def test_a_cut_names_the_context_that_ollama_really_used(fleet):
    corral = await fleet.corral(await fleet.backend(trained_context=8192))
    await corral.chat("word " * 20_000, options={"num_ctx": 65536}, headers=MINE)
    assert "a context of 8,192 tokens" in (await mine(corral))["cause"]
