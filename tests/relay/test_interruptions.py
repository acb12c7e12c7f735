"""A call that Corral stops, moves or sends elsewhere ends as it would have done if left alone."""

import asyncio

import pytest
from aiohttp import web

from app.http.exchange import Exchange
from app.settings import Settings
from simulator.language import signatures
from simulator.spec import NEW
from simulator.wire import Refusal
from tests.support.fleet import line, open_stream
from tests.support.waiting import eventually

LOW = {"X-Corral-Priority": "low"}
KEY = {"X-Api-Key": "lab"}
LAB = [{"name": "lab", "key": "lab", "admin": True}]
start = asyncio.ensure_future
pytestmark = pytest.mark.virtual


@pytest.fixture
def versions():
    return [NEW]


def on(name):
    return {"X-Corral-Backend": name}


async def test_a_moved_stream_goes_back_when_the_faster_backend_crashes(fleet):
    a = await fleet.backend(prompt_tokens_per_second=20, tokens_per_second=10)
    b = await fleet.backend(prompt_tokens_per_second=2000, tokens_per_second=10)
    corral = await fleet.corral(a.entry(slots=1), b.entry(slots=1), health={})
    for name in "ab":
        await corral.chat("other " * 300, headers=on(name))
    busy = start(corral.chat("in 10 words", headers=on("b")))
    await asyncio.sleep(0.3)

    async def crash(_):
        raise Refusal(500, b.spec.crash_message)

    b.answer_with(crash)
    reply = await corral.chat("word " * 600 + "in 200 words")
    await busy
    assert await corral.metric("corral_hedges_total")
    assert (reply.status, reply.backend) == (200, "a"), reply.body


async def test_a_moved_stream_leaves_a_machine_that_is_paused(fleet):
    a = await fleet.backend(tokens_per_second=2)
    b = await fleet.backend(tokens_per_second=10)
    entries = a.entry(slots=1), b.entry(slots=1)
    corral = await fleet.corral(*entries, health={}, routing={"strategy": "fastest"})
    await corral.chat("in 100 words", headers=on("b"))
    busy = start(corral.chat("in 30 words", headers=on("b")))
    await asyncio.sleep(0.1)
    stream = start(corral.chat("in 200 words"))
    await eventually(lambda: a.in_flight)
    await busy
    await eventually(lambda: b.in_flight and not a.in_flight)
    await asyncio.sleep(1)
    assert (await corral.post("/corral/backends/b/pause")).status == 200
    await asyncio.sleep(3)
    where = a.in_flight, b.in_flight
    stream.cancel()
    assert where == (1, 0)


async def test_a_stream_is_not_preempted_once_a_reload_has_left_it_nowhere_to_go_on(fleet):
    a, b = await fleet.backend(tokens_per_second=10), await fleet.backend("n")
    values = {"listen": "127.0.0.1:0", "backends": [a.entry(slots=1, labels=["bulk"]), b.entry()]}
    values |= {"aliases": {"bulk": {"target": "m", "labels": ["bulk"]}}}
    corral = await fleet.corral(load=lambda: Settings.model_validate(values))
    low = start(corral.chat("in 80 words", model="bulk", headers=LOW))
    await asyncio.sleep(1)
    values["backends"] = [a.entry(slots=1), b.entry(labels=["bulk"])]
    assert (await corral.post("/corral/reload")).status == 200
    await corral.chat("in 50 words")
    assert (await low).answer.is_complete


async def test_preemption_does_not_hand_a_call_to_its_fallback(fleet):
    a, b = await fleet.backend("m", tokens_per_second=10), await fleet.backend("n")
    aliases = {"either": {"target": "m", "fallback": ["n"], "fallback_after": "3s"}}
    corral = await fleet.corral(a.entry(slots=1), b.entry(), health={}, aliases=aliases)
    low = start(corral.chat("in 80 words", model="either", headers=LOW, stream=False))
    await asyncio.sleep(1)
    await corral.chat("in 50 words")
    assert (await low).headers.get("x-corral-degraded") is None


async def test_time_inside_ollamas_queue_does_not_count_towards_first_byte(fleet):
    a = await fleet.backend(tokens_per_second=10)
    corral = await fleet.corral(a, health={}, timeouts={"first_byte": "20s"})
    long = start(corral.chat("in 400 words"))
    await asyncio.sleep(1)
    reply = await corral.chat("in 2 words")
    await long
    assert reply.status == 200, reply.body


@pytest.mark.parametrize("what", ["drained before", "drained", "killed"])
async def test_a_prompt_that_fits_nowhere_is_cut_elsewhere_when_the_largest_goes(fleet, what):
    a = await fleet.backend(context=2048, tokens_per_second=10)
    b = await fleet.backend(context=4096, tokens_per_second=10)
    corral = await fleet.corral(
        a.entry(slots=1), b.entry(slots=1), health={}, queue={"outage_grace": "2s"}
    )
    for name in "ab":
        await corral.chat(headers=on(name))
    await asyncio.sleep(10)
    if what == "drained before":
        await corral.post("/corral/backends/b/drain")
    others = [start(corral.chat("in 30 words", headers=on("b")))] if what == "drained" else []
    await asyncio.sleep(0.1)
    long = start(corral.chat("word " * 9000 + "in 50 words", stream=False))
    await asyncio.sleep(0.1)
    if what == "drained":
        others.append(start(corral.chat("in 90 words", headers=on("b"))))
    await asyncio.sleep(4 if what == "drained" else 2)
    await (b.kill() if what == "killed" else corral.post("/corral/backends/b/drain"))
    reply = await long
    await asyncio.gather(*others)
    assert (reply.status, reply.backend) == (200, "a"), reply.body


async def test_a_stream_that_ends_too_long_goes_on_only_on_its_own_build(fleet):
    a = await fleet.backend(context=2048)
    b = await fleet.backend(context=8192, weights="other", signs=True)
    corral = await fleet.corral(a.entry(), b.entry(tier=1), health={}, retries={"resume": False})

    async def fail_late(request):
        response = await open_stream(request)
        await response.write(line("Words of build a "))
        await asyncio.sleep(0.1)
        await response.write(b'{"error":"the prompt is longer than the context length"}\n')
        return response

    a.answer_with(fail_late, "/api/chat")
    answer = (await corral.chat()).answer
    assert not signatures(answer.text)
    assert not answer.is_complete


async def test_speech_is_billed_once(fleet):
    a, b = await fleet.pair()

    def speak_after(seconds):
        async def speak(_):
            await asyncio.sleep(seconds)
            return web.Response(body=b"sound", content_type="audio/mpeg")

        return speak

    corral = await fleet.corral(
        a.entry(slots=1, weight=10),
        b.entry(slots=1),
        health={},
        clients=LAB,
    )
    body = {"model": "m", "input": "word " * 80, "voice": "x"}
    a.answer_with(speak_after(20), "/v1/audio/speech")
    b.answer_with(speak_after(1), "/v1/audio/speech")

    async def billed(headers):
        async def total():
            await asyncio.sleep(3)
            rows = (await corral.get("/corral/usage", KEY)).json["usage"]
            return sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)

        before = await total()
        assert (await corral.post("/v1/audio/speech", body, KEY | headers)).status == 200
        return await total() - before

    await fleet.client(b.url).chat()  # loads the model
    once = await billed(on("b"))
    again = await billed({})
    assert again == once > 0


async def test_a_stream_that_its_own_token_preempts_loses_no_word(fleet, monkeypatch):
    """uvicorn's `send` waits for a slow reader before it writes. This one always waits."""
    write = Exchange.write

    async def drain_then_write(self, frames):
        await asyncio.sleep(0.001)
        await write(self, frames)

    monkeypatch.setattr(Exchange, "write", drain_then_write)
    a = await fleet.backend(slots=2, tokens_per_second=5)
    corral = await fleet.corral(a, health={})
    await corral.chat("in 40 words")
    await asyncio.sleep(10)
    normal = start(corral.chat("in 100 words"))
    await asyncio.sleep(1)
    low = start(corral.chat("low in 40 words", headers=LOW))
    await asyncio.sleep(0.1)
    urgent = start(corral.chat("in 5 words"))
    await asyncio.gather(normal, urgent)
    answer = (await low).answer
    assert await corral.metric("corral_preemptions_total")
    assert answer.is_complete
    assert answer.text.split() == (await corral.chat("low in 40 words")).answer.text.split()


async def test_a_cut_stream_is_not_preempted_while_its_only_holder_changes_build(fleet):
    a = await fleet.backend(tokens_per_second=10)
    b = await fleet.backend(tokens_per_second=10, prompt_tokens_per_second=20)
    entries = a.entry(slots=1), b.entry(slots=1, tier=1)
    corral = await fleet.corral(*entries, health={})
    await corral.chat(headers=on("b"))
    await asyncio.sleep(10)
    low = start(corral.chat("word " * 200 + "in 80 words", headers=LOW))
    await asyncio.sleep(2)
    await a.kill()
    await asyncio.sleep(2)  # b is reading the prompt, to go on with the answer
    b.library.registry["m:latest"] = "newer"
    pull = await corral.post("/api/pull", {"model": "m", "stream": False})
    assert (await corral.chat()).status == 200, pull.body
    assert (await low).answer.is_complete, (await low).answer.frames[-1]
