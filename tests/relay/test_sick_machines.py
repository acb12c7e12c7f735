"""Backends that pass probes, and fail in other ways."""

import asyncio
import json
from time import monotonic

import pytest
from aiohttp import web

from app.relay.attempt import Attempt
from simulator.answers import GENERATING
from simulator.inference import Sabotage
from simulator.language import answer_to, embed
from tests.support.fleet import QUICK_PROBES, each_generation
from tests.support.waiting import eventually


async def problems(corral):
    return " ".join((await corral.status())["warnings"])


@pytest.mark.virtual
@pytest.mark.parametrize("strategy", ["least-inflight", "fastest"])
async def test_a_hung_runner_is_avoided_once_a_few_callers_have_given_up(fleet, strategy, caplog):
    a, b = await fleet.pair(tokens_per_second=100)
    corral = await fleet.corral(a, b.entry(tier=1), routing={"strategy": strategy, "hedge": False})
    a.hold()
    for _ in range(3):
        assert (await corral.chat(headers={"X-Corral-Timeout": "300ms"})).status == 504
        await corral.chat(headers={"X-Corral-Backend": "b"})
    assert {(await corral.chat()).backend for _ in range(3)} == {"b"}
    assert "but no request" not in await problems(corral)  # not until a test request says so
    await asyncio.sleep(15)
    assert "a answers probes, but no request" in await problems(corral)
    assert await corral.metric("corral_problem", backend="a", kind="hung") == 1
    await eventually(lambda: "but no request" in caplog.text)


@pytest.mark.parametrize("path", GENERATING)
@each_generation
async def test_garbage_is_answered_by_another_which_ejects_its_source(fleet, path):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b.entry(tier=1))
    a.inference.sabotage = Sabotage("garbage", after_tokens=0, times=99)
    for stream in (False, True, True):
        assert (await corral.chat("hi", path, stream=stream)).answer.text == answer_to("hi")
    assert await corral.has_states(a="ejected", b="up")
    assert "a gives garbage" in await problems(corral)


async def test_garbage_from_every_backend_is_an_error_and_ejects_nobody(fleet):
    backends = [await fleet.backend() for _ in range(3)]
    corral = await fleet.corral(*backends)
    for backend in backends:
        backend.inference.sabotage = Sabotage("garbage", after_tokens=0, times=99)
    for _ in range(6):
        assert "kept repeating" in (await corral.chat(stream=False)).json["error"]
    assert sum(each.served for each in backends) == 12
    assert set((await corral.states()).values()) == {"up"}


@pytest.mark.parametrize("arguments", [{"text": "...", "done": False}, {"finish_reason": "error"}])
async def test_a_tool_calls_arguments_are_not_taken_for_garbage(fleet, arguments):
    backend = await fleet.backend()
    corral = await fleet.corral(backend)
    call = {"function": {"name": "note", "arguments": arguments}}
    message = {"role": "assistant", "content": "", "tool_calls": [call]}
    reply = {"model": "m", "message": message, "done": True, "eval_count": 9}

    async def answer(_):
        return web.json_response(text=json.dumps(reply, separators=(",", ":")))

    backend.answer_with(answer, "/api/chat")
    assert (await corral.chat(stream=False)).json == reply
    translated = await corral.chat("a long prompt " * 100, "/v1/messages", stream=False)
    assert translated.json["content"][-1]["input"] == arguments


@pytest.mark.parametrize("encoding", ["float", "base64"])
async def test_vectors_of_zeros_never_reach_a_client(fleet, encoding):
    a, b = await fleet.pair("embed")
    corral = await fleet.corral(a, b.entry(tier=1))
    a.inference.sabotage = Sabotage("garbage", after_tokens=0, times=99)
    body = {"model": "embed", "input": "x", "encoding_format": encoding}
    assert (await corral.post("/v1/embeddings", body)).backend == "b"
    assert (await corral.post("/api/embed", body)).json["embeddings"] == [embed("x")]
    b.inference.sabotage = a.inference.sabotage
    assert "vectors of zeros" in (await corral.post("/api/embed", body)).json["error"]


@pytest.mark.parametrize("model", ["m", "piped"])
async def test_an_error_under_status_200_is_a_failed_attempt(fleet, model):
    a, b = await fleet.pair()
    pipelines = {"piped": {"steps": [{"name": name, "model": "m"} for name in "st"]}}
    corral = await fleet.corral(a, b.entry(tier=1), pipelines=pipelines)

    async def error_as_success(_):
        return web.json_response({"error": "out of luck"})

    a.answer_with(error_as_success)
    assert (await corral.chat(model=model, stream=False)).answer.text == answer_to("hi")


@pytest.mark.virtual
async def test_a_machine_on_its_cpu_is_named_and_passed_over_when_idle(fleet):
    a, b = await fleet.backend(is_on_gpu=False, tokens_per_second=40), await fleet.backend()
    corral = await fleet.corral(a, b)
    await corral.chats(2)
    await corral.get("/api/ps")
    assert {(await corral.chat(f"number {n}")).backend for n in range(6)} == {"b"}
    assert "a is running m:latest on its CPU" in await problems(corral)


async def test_a_long_prompt_goes_where_the_default_context_holds_it(fleet):
    a, b = await fleet.backend(), await fleet.backend(context=32768)
    corral = await fleet.corral(a, b.entry(tier=1))
    for name in "ab":
        await corral.chat(headers={"X-Corral-Backend": name})
    await corral.get("/api/ps")
    for path in GENERATING:
        assert (await corral.chat("a " * 10_000, path)).backend == "b"
    assert (await corral.chat("short")).backend == "a"
    assert (await corral.chat("a " * 10_000, options={"num_ctx": 16384})).backend == "a"
    await corral.get("/api/ps")
    assert "a has 4,096, b has 32,768" in await problems(corral)


@pytest.mark.parametrize("how", ["restart", "drain"])
@pytest.mark.virtual
async def test_accepted_requests_wait_for_their_only_holder_to_return(fleet, how):
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(slots=2), health=QUICK_PROBES)
    gate, burst = a.hold(), asyncio.ensure_future(corral.chats(200))
    await eventually(lambda: corral.core.scheduler.queued == 198 and len(a.log) == 2)
    await (a.kill() if how == "restart" else corral.post("/corral/backends/a/drain"))
    gate.set()
    await asyncio.sleep(0.4)
    late = asyncio.ensure_future(corral.chat())
    await eventually(lambda: corral.core.scheduler.queued > 198 + 2 * (how == "restart"))
    await asyncio.sleep(0.2)
    await (a.start() if how == "restart" else corral.post("/corral/backends/a/undrain"))
    assert all(reply.answer.is_complete for reply in (*await burst, await late))


@pytest.mark.virtual
async def test_a_cut_stream_waits_for_its_only_holder_too(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    a.inference.sabotage = Sabotage("stall", after_tokens=4)
    asked = asyncio.ensure_future(corral.chat())
    await eventually(
        lambda: any(each.chunks_received for each in corral.core.pool.backends["a"].leases)
    )
    await a.kill()
    await eventually(lambda: corral.core.scheduler.queued)
    await a.start()
    assert (await asked).answer.text == answer_to("hi")


async def test_a_newcomer_joins_an_outage_that_others_wait_out_for_any_model(fleet):
    a = await fleet.backend("m", "other")
    corral, _ = await fleet.corral(a), a.hold()
    running = asyncio.ensure_future(corral.chat())
    await eventually(lambda: a.log)
    await a.kill()
    await eventually(lambda: corral.core.scheduler.queued)
    newcomer = asyncio.ensure_future(corral.chat(model="other"))
    await eventually(lambda: corral.core.scheduler.queued == 2)
    a.intercept = None
    await a.start()
    assert ((await running).status, (await newcomer).status) == (200, 200)


async def test_the_request_that_finds_the_outage_waits_with_those_behind_it(fleet, monkeypatch):
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(slots=1), health={"interval": "1h"})
    may_connect, send = asyncio.Event(), Attempt._send

    async def send_late(self, request):
        await may_connect.wait()
        return await send(self, request)

    monkeypatch.setattr(Attempt, "_send", send_late)
    await a.kill()
    burst = asyncio.ensure_future(corral.chats(3))
    await eventually(lambda: corral.core.scheduler.queued == 2)
    may_connect.set()
    await eventually(lambda: corral.core.scheduler.queued == 3)
    await a.start()
    corral.core.monitor.probe_now(corral.core.pool.backends["a"])
    assert [reply.status for reply in await burst] == [200] * 3


async def test_a_newcomer_joins_an_outage_that_running_requests_have_yet_to_notice(fleet):
    a = await fleet.backend()
    corral, gate = await fleet.corral(a, health={"interval": "1h"}), a.hold()
    running = asyncio.ensure_future(corral.chat())
    await eventually(lambda: a.log)
    backend = corral.core.pool.backends["a"]
    corral.core.scheduler.health.went_down(backend, "refuses connections", monotonic())
    newcomer = asyncio.ensure_future(corral.chat())
    await eventually(lambda: corral.core.scheduler.queued)
    gate.set()
    corral.core.monitor.probe_now(backend)
    assert ((await running).status, (await newcomer).status) == (200, 200)


@pytest.mark.virtual
async def test_the_wait_for_a_holder_has_an_end_and_a_newcomer_alone_is_told_at_once(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(slots=1), queue={"outage_grace": "300ms"})
    a.hold()
    burst = asyncio.ensure_future(corral.chats(5))
    await eventually(lambda: corral.core.scheduler.queued == 4 and a.log)
    await a.kill()
    assert {reply.status for reply in await burst} == {503}
    patient = await fleet.corral(a, queue={"outage_grace": "1h"})
    assert (await patient.chat()).status == 503
