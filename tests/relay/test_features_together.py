"""Promises that once held for each of two features, and not for both. Times here are virtual."""

import asyncio
from time import monotonic

import pytest
from aiohttp import web

from app.protocol.requests import LoadOptions
from simulator.answers import GENERATING
from simulator.inference import Sabotage
from simulator.language import answer_to, embed, signatures
from simulator.other_servers import SimulatedLlamaCpp, SimulatedOpenAI
from simulator.spec import NEW, OLD
from simulator.virtual.loop import running_loop
from simulator.wire import Refusal
from tests.support.fleet import line
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual

LOW = {"X-Corral-Priority": "low"}
KEY = {"X-Api-Key": "lab"}
LAB = [{"name": "lab", "key": "lab", "admin": True}]
TEXTS = [f"text number {n}" for n in range(600)]
MANY = {"model": "embed", "input": TEXTS}
start = asyncio.ensure_future


@pytest.fixture
def versions():
    return [NEW]


def on(name):
    return {"X-Corral-Backend": name}


async def serve(fleet, *backends, **settings):
    return await fleet.corral(*backends, health={}, **settings)


async def seconds(work):
    began = monotonic()
    await work
    return monotonic() - began


async def tokens_billed(corral):
    await asyncio.sleep(3)
    rows = (await corral.get("/corral/usage", KEY)).json["usage"]
    return sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)


async def test_a_client_that_gives_up_on_long_answers_has_no_backend_called_hung(fleet, caplog):
    backends = [await fleet.backend(slots=4, tokens_per_second=10) for _ in range(3)]
    corral = await serve(fleet, *(each.entry(slots=4) for each in backends))
    long = [start(corral.chat("in 500 words", stream=False)) for _ in range(9)]
    await asyncio.sleep(1)
    await corral.chat("in 2 words")
    long += [start(corral.chat("in 500 words", stream=False)) for _ in range(51)]
    await asyncio.sleep(5)
    for each in long:
        each.cancel()
    await asyncio.sleep(30)
    assert (await corral.status())["warnings"] == []
    assert "no request" not in caplog.text


async def test_a_model_that_was_stopped_is_not_taken_to_have_been_evicted(fleet):
    a = await fleet.backend("p", "q", tokens_per_second=100, load_seconds=0.1)
    corral = await serve(fleet, a.entry(slots=1))
    await corral.chat(model="p")
    await corral.post("/api/generate", {"model": "p", "keep_alive": 0})
    long = start(corral.chat("in 900 words", model="q"))
    await asyncio.sleep(3)
    assert await seconds(corral.chat("in 2 words", model="p")) < 0.5
    await long


async def test_a_split_call_neither_waits_behind_its_pieces_nor_fills_the_queue(fleet):
    backends = [await fleet.backend("embed", slots=4, prompt_tokens_per_second=50) for _ in "ab"]
    entries = [each.entry(slots=4) for each in backends]
    corral = await serve(fleet, *entries, queue={"timeout": "1s"})
    assert (await corral.post("/api/embed", MANY)).json["embeddings"] == [*map(embed, TEXTS)]
    corral = await serve(fleet, *entries, queue={"max_requests": 20})
    calls = [start(corral.post("/api/embed", MANY)) for _ in range(4)]
    await asyncio.sleep(0.1)
    assert (await corral.post("/api/embed", MANY | {"input": "me"})).status == 200
    assert {each.status for each in await asyncio.gather(*calls)} == {200}


async def test_a_split_call_that_is_refused_is_free(fleet):
    corral = await serve(fleet, *await fleet.pair("embed", context=9), clients=LAB)
    body = MANY | {"input": [*TEXTS, "long " * 10], "truncate": False}
    assert (await corral.post("/api/embed", body, KEY)).status == 400
    assert await tokens_billed(corral) == 0


async def test_a_split_call_that_has_begun_is_not_stopped_by_a_quota(fleet):
    a, b = await fleet.pair("embed", "m", prompt_tokens_per_second=200)
    corral = await serve(fleet, a, b, clients=[LAB[0] | {"tokens_per_day": 5}])
    split = start(corral.post("/api/embed", MANY, KEY))
    await asyncio.sleep(0.1)
    assert (await corral.chat(headers=KEY)).status == (await split).status == 200


async def test_on_a_busy_fleet_calls_are_not_cut_into_tiny_pieces(fleet):
    backends = [await fleet.backend("embed", prompt_tokens_per_second=2000) for _ in range(3)]
    corral = await serve(fleet, *(each.entry(slots=1) for each in backends))

    async def client():
        for _ in range(4):
            await corral.post("/api/embed", MANY | {"input": TEXTS[:32]})

    await asyncio.gather(*(client() for _ in range(16)))
    assert sum(len(each.log) for each in backends) < 2 * 64


async def test_a_split_call_whose_build_has_gone_is_answered_whole_by_another(fleet):
    a, b = await fleet.pair("embed", prompt_tokens_per_second=200, signs=True)
    other = await fleet.backend("embed", weights="other", signs=True)
    corral = await serve(fleet, a, b, other, queue={"outage_grace": 0})
    await corral.post("/corral/pin", {"model": "embed", "backends": ["a", "c"]})
    split = start(corral.post("/api/embed", MANY))
    await asyncio.sleep(2)
    await asyncio.gather(a.kill(), b.kill())
    vectors = (await split).json["embeddings"]
    assert (len(vectors), len({each[-1] for each in vectors})) == (len(TEXTS), 1)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/corral/backends/a/drain", None), ("/api/pull", {"model": "m", "stream": False})],
    ids=["drained", "given a new version"],
)
async def test_a_preempted_stream_is_finished_although_its_only_holder_is(fleet, path, body):
    a = await fleet.backend(tokens_per_second=10, signs=True)
    corral = await serve(fleet, a.entry(slots=1))
    low = start(corral.chat("in 80 words", headers=LOW))
    await asyncio.sleep(1)
    urgent = start(corral.chat("in 50 words"))
    await eventually(lambda: corral.metric("corral_preemptions_total"))
    a.library.registry["m:latest"] = "newer"
    assert (await corral.post(path, body)).status == (await urgent).status == 200
    answer = (await low).answer
    assert (answer.is_complete, len(answer.text.split()), len(signatures(answer.text))) == (
        True,
        80,
        1,
    )


async def test_a_generate_stream_keeps_its_context_under_urgent_work(fleet):
    corral = await serve(fleet, (await fleet.backend(tokens_per_second=10)).entry(slots=1))
    low = start(corral.chat("in 80 words", "/api/generate", LOW))
    await asyncio.sleep(1)
    await corral.chat()
    assert "context" in (await low).answer.frames[-1]


async def hedged(fleet, *others, **settings):
    """A slow backend a has a long request, which b has been racing for a second."""
    a, b = await fleet.backend(tokens_per_second=5), await fleet.backend(tokens_per_second=50)
    entries = [each.entry(slots=1) for each in (a, b, *others)]
    corral = await serve(fleet, *entries, **settings)
    for name in "ab":
        await corral.chat("in 150 words", headers=on(name))
    busy = [start(corral.chat("in 20 words", headers=on(e["name"]))) for e in entries[1:]]
    await asyncio.sleep(0.1)
    slow = start(corral.chat("in 150 words", stream=False))
    await asyncio.gather(*busy)
    await eventually(lambda: a.in_flight and b.in_flight)
    await asyncio.sleep(1)
    return corral, a, b, slow


async def test_a_hedge_answers_when_its_original_dies(fleet):
    _, a, b, slow = await hedged(fleet, retries={"attempts": 1})
    await a.kill()
    assert ((await slow).status, (await slow).backend, len(b.log)) == (200, "b", 3)


async def test_a_hedge_is_not_stopped_for_a_request_that_an_idle_backend_can_take(fleet):
    corral, _, _, slow = await hedged(fleet, c := await fleet.backend(tokens_per_second=20))
    assert (await corral.chat()).backend == c.name
    assert await seconds(slow) < 3


async def test_a_backend_that_missed_a_change_gets_no_hedge(fleet):
    a = await fleet.backend(tokens_per_second=5, signs=True)
    b = await fleet.backend(tokens_per_second=500, signs=True)
    corral = await serve(fleet, a.entry(slots=1), b.entry(slots=1))
    old = signatures((await corral.chat(headers=on("b"))).answer.text)
    await b.kill()
    await eventually(lambda: corral.has_states(b="down"))
    a.library.registry["m:latest"] = "newer"
    await corral.post("/api/pull", {"model": "m", "stream": False})

    async def never_catch_up(request):
        if "blobs" in request.path or request.path in ("/api/pull", "/api/push"):
            raise Refusal(500, "no space left on device")

    a.intercept = b.intercept = never_catch_up
    await b.start()
    await eventually(lambda: corral.has_states(b="up"))
    await corral.chat(headers=on("b"))
    reply = await corral.chat("in 100 words", stream=False)
    assert signatures(reply.answer.text).isdisjoint(old)


async def test_a_hedge_on_llama_cpp_is_given_a_slot_of_its_own(fleet):
    slow = await fleet.other(SimulatedLlamaCpp, "m", tokens_per_second=5)
    fast = await fleet.other(SimulatedLlamaCpp, "m", slots=2, tokens_per_second=200)
    corral = await serve(fleet, slow.entry(slots=1, weight=10), fast.entry())
    await corral.chat(headers=on("b") | {"X-Corral-Conversation": "kept"})
    assert (await corral.chat("in 150 words", stream=False)).backend == "b"
    turn, hedge = fast.bodies("/v1/chat/completions")
    assert hedge.get("id_slot") not in (None, turn["id_slot"])


async def test_low_work_that_has_earned_its_turn_keeps_it(fleet):
    a = await fleet.backend(tokens_per_second=10)
    corral = await serve(fleet, a.entry(slots=1))
    backlog = [start(corral.chat("in 10 words")) for _ in range(100)]
    await asyncio.sleep(0.5)
    assert await seconds(corral.chat("bulk in 50 words", headers=LOW, stream=False)) < 30
    assert sum(b"bulk" in each.body for each in a.log) == 1
    await asyncio.gather(*backlog)


async def test_a_look_up_leaves_a_hung_ollama_although_the_fleet_has_another_kind(fleet):
    a, b = await fleet.pair()
    corral = await serve(fleet, a, b, (await fleet.other(SimulatedOpenAI, "other")).entry())
    a.hold()
    assert await seconds(asyncio.wait_for(corral.post("/api/show", {"model": "m"}), 60)) < 5


async def test_a_pipelines_step_does_not_unload_a_kept_model(fleet):
    a = await fleet.backend()
    corral = await serve(
        fleet,
        a.entry(keep_loaded=["m"]),
        aliases={"brief": {"target": "m", "keep_alive": 0}},
        pipelines={"piped": {"steps": [{"name": "only", "model": "brief"}]}},
    )
    await corral.chat(model="piped")
    assert [each["keep_alive"] for each in a.bodies()] == [-1]


async def test_a_lease_that_is_never_sent_changes_no_estimate(fleet):
    a = await fleet.backend(tokens_per_second=10)
    corral = await serve(fleet, a.entry(slots=1), clients=[LAB[0] | {"tokens_per_day": 5}])
    first = start(corral.chat(headers=KEY))
    await asyncio.sleep(0.1)
    queued = [corral.chat(headers=KEY), corral.chat(headers=KEY, options={"num_ctx": 8192})]
    assert [each.status for each in await asyncio.gather(first, *queued)][::2] == [200, 429]
    assert corral.core.pool.backends["a"].memory.holds("m:latest", LoadOptions())


@pytest.mark.parametrize("path", GENERATING)
async def test_a_backends_error_is_the_same_after_a_heartbeat(fleet, path):
    a = await fleet.backend()
    direct = await serve(fleet, a)
    beating = await serve(fleet, a, timeouts={"heartbeat": "1s"})

    async def refuse_late(request):
        await asyncio.sleep(3)
        raise Refusal(400, "the prompt is too long")

    a.answer_with(refuse_late)
    late, plain = await beating.chat(path=path), await direct.chat(path=path)
    assert (late.status, plain.status) == (200, 400)
    assert late.answer.frames[-1]["error"] == plain.json["error"]


@pytest.mark.parametrize("path", GENERATING)
async def test_a_fallback_after_a_heartbeat_is_announced_in_the_stream(fleet, path):
    a = await fleet.backend("m", "n", tokens_per_second=10)
    aliases = {"either": {"target": "m", "fallback": ["n"], "fallback_after": "3s"}}
    corral = await serve(fleet, a.entry(slots=1), aliases=aliases, timeouts={"heartbeat": "1s"})
    busy = start(corral.chat("in 100 words"))
    await asyncio.sleep(0.1)
    reply = await corral.chat(path=path, model="either")
    is_native = path.startswith("/api/")
    notice = (
        b'"corral_degraded":"fallback=n"' if is_native else b": x-corral-degraded: fallback=n\n"
    )
    assert (reply.body.count(notice), reply.answer.text) == (1, answer_to("hi"))
    await busy


async def test_a_backend_is_not_blamed_when_corral_itself_is_held_up(fleet):
    corral = await serve(fleet, await fleet.backend())
    loop = running_loop()
    await corral.status()
    loop.network.dialling.clear()
    asking = start(corral.chat())
    await loop.network.dialling.wait()
    loop.hold_up(60)
    assert (await asking).status == 200


async def test_counting_slots_does_not_reload_a_model_at_other_options(fleet):
    a = await fleet.backend(version=OLD, slots=2, tokens_per_second=20)
    corral = await serve(fleet, a)
    await corral.chat(options={"num_ctx": 8192})

    async def without_timings(_):
        await asyncio.sleep(0.5)
        return web.Response(body=line("hi", done=True), content_type="application/json")

    a.answer_with(without_timings, "/api/chat")
    await corral.chats(20, stream=False, options={"num_ctx": 8192})
    assert {each["options"].get("num_ctx") for each in a.bodies("/api/generate")} == {8192}


async def test_one_clients_num_ctx_is_not_taken_for_a_backends_default(fleet):
    a, b = await fleet.pair(tokens_per_second=10)
    await fleet.client(a.url).chat(options={"num_ctx": 16})
    await fleet.client(b.url).chat()
    corral = await serve(fleet, a.entry(slots=1), b.entry(slots=1))
    replies = await asyncio.gather(*(corral.chat("a long prompt " * 20) for _ in range(2)))
    assert {each.backend for each in replies} == {"a", "b"}


async def test_with_preempt_off_a_swap_stops_nothing(fleet):
    a = await fleet.backend("m", "n", max_loaded=1, tokens_per_second=10, load_seconds=1)
    corral = await serve(fleet, a.entry(slots=2), routing={"preempt": False})
    await corral.chat(model="m")
    second = start(corral.chat("in 60 words", model="n"))
    await asyncio.sleep(0.5)
    await asyncio.gather(second, corral.chat(model="m"))
    assert len(a.log) == 3


async def test_one_machines_memory_limit_is_not_kept_for_another(fleet):
    small = await fleet.backend("m", "n", max_loaded=1, tokens_per_second=10, load_seconds=1)
    large = await fleet.backend("m", "n", tokens_per_second=10, load_seconds=1)
    corral = await serve(fleet, small.entry(slots=1), large.entry(slots=1))
    for model in "mnm":
        await corral.chat(model=model, headers=on("a"))
        await asyncio.sleep(10)
    long = start(corral.chat("in 200 words", headers=on("b")))
    await asyncio.sleep(2)
    backlog = (corral.chat("in 2 words", model="n", headers=on("b")) for _ in range(6))
    small_is_busy = start(corral.chat("in 100 words", model="n", headers=on("a")))
    await asyncio.sleep(0.1)
    assert await seconds(asyncio.gather(*backlog)) < 4
    await asyncio.gather(long, small_is_busy)


async def test_a_route_that_another_kind_of_server_lacks_is_refused_in_its_dialect(fleet):
    corral = await serve(fleet, (await fleet.other(SimulatedOpenAI, "m")).entry())
    reply = await corral.chat(path="/v1/messages")
    assert (reply.status, reply.json["error"]["type"]) == (404, "not_found_error")


async def test_a_cut_completion_on_llama_cpp_goes_on_without_a_chat_template(fleet):
    a, b = [await fleet.other(SimulatedLlamaCpp, "m") for _ in "ab"]
    corral = await serve(fleet, a.entry(), b.entry(tier=1))
    whole = (await corral.chat(path="/v1/completions")).answer.text
    a.inference.sabotage = Sabotage("cut", after_tokens=3)
    assert (await corral.chat(path="/v1/completions")).answer.text == whole
