"""Failures before any byte has reached the client."""

import asyncio

import pytest
from aiohttp import web

from app.scheduling.health.blame import Timings
from simulator.inference import Sabotage
from simulator.language import answer_to
from simulator.wire import Refusal, cut
from tests.support.fleet import line, open_stream
from tests.support.waiting import eventually

OUT_OF_MEMORY = "model requires more system memory (45.1 GiB) than is available (22.3 GiB)"


@pytest.fixture
async def two(fleet):
    """Backend a is always tried first."""
    a, b = await fleet.pair("m", "n")
    return a, b, await fleet.corral(a, b.entry(tier=1))


@pytest.mark.parametrize(
    "refusal",
    [
        Refusal(404, "model 'm' not found"),
        Refusal(503, "server busy, please try again.  maximum pending requests exceeded"),
        Refusal(500, OUT_OF_MEMORY),
        Refusal(400, 'do embedding request: Post "http://127.0.0.1:1/embedding": EOF'),
        Refusal(500, "something new"),
    ],
)
async def test_a_refusal_that_another_backend_might_not_give_is_tried_there(two, refusal):
    a, _, corral = two
    a.refusal = refusal
    reply = await corral.chat()
    assert (reply.backend, reply.answer.text) == ("b", answer_to("hi"))


@pytest.mark.parametrize("how", ["crash", "cut"])
async def test_a_request_that_is_not_streamed_runs_again(two, how):
    a, b, corral = two
    a.inference.sabotage = Sabotage(how, after_tokens=5, times=9)
    assert (await corral.chat(stream=False, format="json")).answer.text == answer_to("hi")
    assert b.bodies() == a.bodies()[:1]


@pytest.mark.parametrize(
    "body", [b'{"error": "out of luck"}\n', b"<html>\n", line("half")[:20], b""]
)
@pytest.mark.parametrize("content_type", ["application/x-ndjson", "application/json"])
async def test_a_reply_that_goes_wrong_at_once_under_status_200_starts_afresh(
    two, body, content_type
):
    a, _, corral = two

    async def go_wrong(request):
        response = await open_stream(request, content_type)
        await response.write(body)
        return response if content_type.endswith("ndjson") else cut(request)

    a.answer_with(go_wrong)
    assert (await corral.chat(tools=[{}])).answer.text == answer_to("hi")


async def test_a_dead_backend_costs_no_request_however_many_it_had(fleet):
    a, b = await fleet.pair(slots=500)
    corral = await fleet.corral(a.entry(slots=500), b.entry(slots=500, tier=1))
    a.hold()
    burst = asyncio.ensure_future(corral.chats(300))
    await eventually(lambda: len(a.log) == 300)
    await a.kill()
    assert all(reply.answer.is_complete for reply in await burst)


async def test_the_clients_own_mistake_is_passed_on_and_not_retried(two):
    _, b, corral = two
    for _ in range(10):
        reply = await corral.chat(options={"num_ctx": "x"})
        assert reply.status == 500
        assert reply.json == {"error": 'option "num_ctx" must be of type integer'}
    assert not b.log
    assert await corral.states() == {"a": "up", "b": "up"}


async def test_a_request_that_fails_everywhere_ejects_nobody_and_causes_no_storm(fleet):
    backends = [await fleet.backend() for _ in range(3)]
    corral = await fleet.corral(*backends)
    for backend in backends:
        backend.refusal = Refusal(500, "something new")
    began = asyncio.get_running_loop().time()
    replies = await corral.chats(400)
    elapsed = asyncio.get_running_loop().time() - began
    assert {reply.status for reply in replies} == {502}
    assert "something new" in replies[0].json["error"]
    assert sum(len(each.log) for each in backends) <= 400 + 100 + 400 * 0.2 + elapsed * 10
    assert set((await corral.states()).values()) == {"up"}


async def test_a_request_that_kills_two_runners_is_not_given_a_third(fleet):
    backends = [await fleet.backend() for _ in range(3)]
    corral = await fleet.corral(*backends)
    for backend in backends:
        backend.inference.sabotage = Sabotage("crash", after_tokens=0)
    assert (await corral.chat()).status == 502
    assert sum(each.served for each in backends) == 2


async def test_a_model_that_does_not_fit_is_avoided_there_and_nothing_else_is(two):
    a, _, corral = two
    a.refusal = Refusal(500, a.spec.out_of_memory_message)
    await corral.chats(5)
    a.refusal = None
    assert [(await corral.chat(model=model)).backend for model in "mn"] == ["b", "a"]


async def test_a_backend_that_passes_probes_but_fails_requests_is_ejected(fleet):
    a, b = await fleet.backend(), await fleet.backend(slots=50, load_seconds=0.2)
    a.refusal = Refusal(500, "something new")
    corral = await fleet.corral(a, b)
    assert all(reply.answer.is_complete for reply in await corral.chats(50))
    assert len(a.log) < 10
    a.refusal = None
    await asyncio.sleep(0.15)  # some probes pass
    assert await corral.states() == {"a": "ejected", "b": "up"}
    assert {reply.backend for reply in await corral.chats(6)} == {"b"}
    await b.kill()
    assert (await corral.chat()).backend == "a", "it is still better than nothing"


async def test_a_connection_closed_just_as_it_is_reused_is_no_fault(fleet):
    a, used = await fleet.backend(), set()
    corral = await fleet.corral(a, retries={"attempts": 1})

    async def close_on_reuse(request):
        is_reused = request.transport in used
        used.add(request.transport)
        return cut(request) if is_reused else None

    a.answer_with(close_on_reuse)
    assert [(await corral.chat(stream=False)).status for _ in range(8)] == [200] * 8
    assert len(a.log) == 12
    assert await corral.metric("corral_failed_attempts_total") == 0


@pytest.mark.virtual
async def test_a_backend_that_is_only_slow_is_left_alone(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(
        a,
        b.entry(tier=1),
        timeouts={"stall": "200ms", "connect": "200ms"},
        timings=Timings(frozen_after=0.01),
    )
    asyncio.get_running_loop().call_later(0.8, a.hold().set)
    assert (await corral.chat(stream=False)).backend == "a"
    assert (len(a.log), len(b.log), await corral.states()) == (1, 0, {"a": "up", "b": "up"})


@pytest.mark.virtual
async def test_a_backend_that_streams_but_misses_probes_stays_up(fleet):
    a = await fleet.backend(tokens_per_second=50, answer_tokens=75)
    corral = await fleet.corral(a, health={"interval": "10ms", "timeout": "500ms"})
    async with corral.stream() as response:
        a.freeze()
        await response.read()
        assert await corral.states() == {"a": "up"}


@pytest.mark.virtual
async def test_a_backend_that_never_answers_gets_504_and_in_the_end_is_ejected(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b, timeouts={"first_byte": "600ms"})
    a.hold()
    for count in (1, 2, 3):
        stuck = asyncio.create_task(corral.chat(headers={"X-Corral-Backend": "a"}))
        await eventually(lambda count=count: len(a.log) == count)
        assert (await corral.chat()).backend == "b"
        assert (await stuck).status == 504
    assert (len(b.log), await corral.states()) == (3, {"a": "ejected", "b": "up"})


async def test_a_frozen_backends_requests_move_only_if_another_holder_is_up(fleet):
    a, b = await fleet.backend("m", "only-a"), await fleet.backend("m")
    corral = await fleet.corral(
        a,
        b.entry(tier=1),
        health={"interval": "50ms", "timeout": "500ms"},
        timings=Timings(frozen_after=0.3),
    )
    thaw = a.freeze()
    alone = asyncio.create_task(corral.chat(model="only-a"))
    assert (await corral.chat()).backend == "b"
    assert not alone.done()
    thaw.set()
    assert (await alone).answer.is_complete


@pytest.mark.parametrize("content_type", ["application/x-ndjson", "application/json"])
async def test_an_endless_line_is_cut_off(fleet, content_type):
    a = await fleet.backend()
    corral = await fleet.corral(a, limits={"max_buffered": "20MiB"}, retries={"attempts": 1})

    async def endless(request):
        response = await open_stream(request, content_type)
        for _ in range(200):
            await response.write(b"x" * 2**20)
        return response

    a.answer_with(endless)
    error = (await corral.chat()).json["error"]
    assert ("over 16 MiB" if content_type.endswith("ndjson") else "max_buffered") in error


async def test_what_a_backend_quotes_reaches_the_client_but_not_the_log(fleet, caplog):
    a = await fleet.backend()
    corral = await fleet.corral(a)

    async def quote_the_prompt(request):
        return web.Response(status=500, text=await request.text())

    a.answer_with(quote_the_prompt)
    assert "my diary" in (await corral.chat("my diary")).json["error"]
    corral.core.reporter.flush()
    (logged,) = [fields for record in caplog.records for fields in getattr(record, "requests", ())]
    assert "status 500" in logged["error"]
    assert "diary" not in str(logged)


async def test_one_call_is_at_most_one_strike(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a, retries={"attempts": 5})
    a.inference.sabotage = Sabotage("cut", after_tokens=0, times=99)
    assert (await corral.chat()).status == 502
    assert await corral.states() == {"a": "up"}


async def test_a_stale_404_is_not_passed_on_while_a_holder_is_down(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b)
    a.refusal = Refusal(404, "model 'm' not found")
    await b.kill()
    await eventually(lambda: corral.has_states(b="down"))
    assert (await corral.chat()).status == 503


async def test_a_busy_backend_does_not_draw_every_request_by_refusing_quickly(fleet):
    a, b = await fleet.pair()

    async def busy(_):
        return web.json_response({"error": "server busy, please try again."}, status=503)

    a.answer_with(busy)
    corral = await fleet.corral(a, b, timings=Timings(cool_down=600))
    assert {reply.status for reply in await corral.chats(200)} == {200}
    assert len(a.log) <= 2
    assert await corral.has_states(a="up")


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    "refusal",
    [
        Refusal(503, "server busy, please try again."),
        Refusal(500, OUT_OF_MEMORY),
        Refusal(404, "model not found"),
        Refusal(500, "something new"),
    ],
    ids=str,
)
@pytest.mark.parametrize("first_dies", [True, False])
async def test_refusals_cost_no_attempt_once_a_machine_has_died_under_a_request(
    fleet, first_dies, refusal, streams
):
    backends = [await fleet.backend() for _ in range(5)]
    corral = await fleet.corral(*(each.entry(tier=tier) for tier, each in enumerate(backends)))
    for backend in backends[first_dies:4]:
        backend.refusal = refusal
    backends[0].inference.sabotage = Sabotage("cut", after_tokens=0, times=9)
    reply = await corral.chat(stream=streams)
    assert reply.backend == ("e" if first_dies else "c")
    assert reply.answer.is_complete == first_dies
