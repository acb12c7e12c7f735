"""Split calls, copies and pre-emption, as a client sees them."""

import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from app.features.embeddings.pieces import Pieces
from simulator.answers import GENERATING
from simulator.inference import Sabotage
from simulator.language import answer_to, embed
from simulator.spec import NEW
from simulator.wire import Refusal
from tests.support.scheduling import Desk
from tests.support.waiting import eventually

TEXTS = [f"text number {n}" for n in range(200)]
MANY = {"model": "embed", "input": TEXTS}
LOW = {"X-Corral-Priority": "low"}


@pytest.fixture
def versions():
    return [NEW]


@given(
    st.lists(st.text(max_size=50), min_size=1),
    st.lists(st.sampled_from([0, 1e-6, 1e-3]), min_size=2, max_size=2),
    st.randoms(),
)
def test_the_pieces_are_every_text_once_and_in_order(texts, speeds, random):
    runners = Desk(a={}, b={}).pool.holders["m"]
    for runner, speed in zip(runners, speeds, strict=True):
        runner.speed.per_character.add(speed)
    pieces, taken = Pieces(texts, runners, lambda: random.randint(1, 16)), []
    while pieces:
        piece = pieces.take(random.choice(runners))
        assert piece
        taken += piece
    assert taken == [*range(len(texts))]


@pytest.mark.parametrize(("calls", "texts"), [(1, 1), (3, 5)])
def test_a_slow_runner_takes_few_texts_unless_other_calls_keep_the_fleet_busy(calls, texts):
    slow, fast = Desk(a={}, b={}).pool.holders["m"]
    slow.speed.per_character.add(1e-3)
    fast.speed.per_character.add(1e-5)
    assert len(Pieces(["x" * 30] * 32, [slow, fast], lambda: calls).take(slow)) == texts


@pytest.mark.parametrize(
    ("path", "encoding"),
    [("/api/embed", None), ("/v1/embeddings", "float"), ("/v1/embeddings", "base64")],
)
async def test_a_split_call_gives_what_one_server_would(fleet, path, encoding):
    a, b = await fleet.pair("embed", prompt_tokens_per_second=5000)
    other = await fleet.backend("embed", weights="other")
    corral = await fleet.corral(other, a, b)
    body = MANY | {"encoding_format": encoding, "dimensions": 8}
    split = await corral.post(path, body)
    assert (len(a.log) > 1, len(b.log) > 1, other.log) == (True, True, [])
    assert {json.loads(each.body)["dimensions"] for each in a.log} == {8}
    alone = (await fleet.client(a.url).post(path, body)).json
    assert split.json | {key: alone[key] for key in alone if "duration" in key} == alone
    assert split.backend in ("a", "b")
    assert await corral.metric("corral_tokens_total", kind="prompt") == 600
    assert (
        await corral.metric("corral_split_calls_total")
        == await corral.metric("corral_requests_total")
        == 1
    )


@pytest.mark.parametrize(
    ("body", "headers", "routing"),
    [
        (MANY | {"input": TEXTS[:20]}, {}, {}),
        (MANY, {"X-Corral-Backend": "a"}, {}),
        (MANY, {}, {"split_embeddings": False}),
    ],
    ids=["small", "pinned", "switched off"],
)
async def test_what_passes_untouched(fleet, body, headers, routing):
    a, b = await fleet.pair("embed")
    await (await fleet.corral(a, b, routing=routing)).post("/api/embed", body, headers)
    assert [each.body for each in a.log + b.log] == [json.dumps(body).encode()]


async def test_a_failed_piece_is_tried_elsewhere_and_a_bad_input_fails_the_call(fleet):
    a, b = await fleet.pair("embed", context=9)
    corral = await fleet.corral(a, b)
    a.refusal = Refusal(500, "something new")
    assert (await corral.post("/api/embed", MANY)).json["embeddings"] == [*map(embed, TEXTS)]
    a.refusal, b.served = None, 0
    bad = await corral.post(
        "/api/embed", MANY | {"input": [*TEXTS, "long " * 10], "truncate": False}
    )
    assert (bad.status, bad.json) == (400, {"error": "the input length exceeds the context length"})


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": None, "total_tokens": 0}])
async def test_a_server_that_counts_no_tokens_can_share_a_call(fleet, usage):
    async def answer(request):
        vectors = enumerate(map(embed, json.loads(await request.read())["input"]))
        data = [{"embedding": vector, "index": index} for index, vector in vectors]
        return web.json_response({"data": data, "usage": usage})

    a, b = await fleet.pair("embed")
    for each in (a, b):
        each.answer_with(answer, "/v1/embeddings")
    corral = await fleet.corral(a, b)
    whole = await corral.post("/v1/embeddings", MANY, {"X-Corral-Backend": "a"})
    split = await corral.post("/v1/embeddings", MANY)
    assert (whole.status, split.status, split.json) == (200, 200, whole.json)


async def test_a_hang_up_cancels_every_piece(fleet):
    a, b = await fleet.pair("embed", prompt_tokens_per_second=0.01)
    corral = await fleet.corral(a, b)
    asking = asyncio.ensure_future(corral.post("/api/embed", MANY))
    await eventually(lambda: a.in_flight and b.in_flight)
    asking.cancel()
    await eventually(lambda: corral.holds_nothing() and not a.in_flight + b.in_flight)


async def test_another_client_waits_for_a_piece_and_not_for_the_call(fleet):
    a, b = await fleet.pair("embed")
    clients = [{"name": name, "key": name} for name in ("bulk", "query")]
    corral = await fleet.corral(
        a.entry(slots=1), b.entry(slots=1), clients=clients, queue={"max_requests": 3}
    )
    gates = [a.hold(), b.hold()]
    bulk = asyncio.ensure_future(corral.post("/api/embed", MANY, {"X-Api-Key": "bulk"}))
    await eventually(lambda: corral.core.scheduler.queued == 2)
    query = asyncio.ensure_future(
        corral.post("/api/embed", MANY | {"input": "me"}, {"X-Api-Key": "query"})
    )
    await eventually(lambda: corral.core.scheduler.queued == 3)
    gates[0].set()
    await query
    gates[1].set()
    assert [body["input"] for body in a.bodies("/api/embed")].index("me") <= 2
    assert (await bulk).status == 200


async def test_a_split_call_survives_a_queue_with_no_room(fleet):
    a, b = await fleet.pair("embed")
    corral = await fleet.corral(a.entry(slots=1), b.entry(slots=1), queue={"max_requests": 0})
    assert (await corral.post("/api/embed", MANY)).json["embeddings"] == [*map(embed, TEXTS)]


@pytest.mark.parametrize("copy_fails", [False, True])
@pytest.mark.virtual
async def test_the_first_of_two_answers_is_kept(fleet, copy_fails):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b)
    gate = a.hold()
    await corral.chat(headers={"X-Corral-Backend": "b"})
    b_gate, busy = b.hold(), asyncio.ensure_future(corral.chat())
    await eventually(lambda: len(b.log) == 2)
    slow = asyncio.ensure_future(corral.chat(stream=False))
    await eventually(lambda: a.log)
    b_gate.set()
    await busy
    b.refusal = Refusal(500, "something new") if copy_fails else None
    await eventually(lambda: corral.metric("corral_hedges_total"))
    gate.set()
    assert ((await slow).answer.text, (await slow).backend) == (answer_to("hi"), "ba"[copy_fails])
    assert await corral.metric("corral_hedges_total", outcome="lost" if copy_fails else "won") == 1


@pytest.mark.virtual
async def test_under_fastest_a_slow_stream_moves_to_an_idle_backend(fleet):
    a, b = (
        await fleet.backend(tokens_per_second=5, answer_tokens=200),
        await fleet.backend(answer_tokens=200),
    )
    corral = await fleet.corral(a, b, routing={"strategy": "fastest"})
    slow = asyncio.ensure_future(corral.chat())
    await eventually(lambda: a.log)
    await corral.chat(headers={"X-Corral-Backend": "b"})
    assert ((await slow).answer.text, (await slow).backend) == (answer_to("hi", 200), "a")
    assert await corral.metric("corral_hedges_total", outcome="moved") == 1
    assert await corral.metric("corral_failed_attempts_total") == 0


@pytest.mark.parametrize(
    ("path", "stream"),
    [(path, False) for path in GENERATING]
    + [(path, True) for path in GENERATING if path not in ("/api/generate", "/v1/completions")],
)
@pytest.mark.virtual
async def test_displaced_work_sees_only_a_delay(fleet, path, stream):
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(slots=1), retries={"attempts": 1})
    a.inference.sabotage = Sabotage("stall", after_tokens=4)
    low = asyncio.ensure_future(corral.chat("bulk", path, LOW, stream=stream))
    leases = corral.core.pool.backends["a"].leases
    await eventually(
        lambda: a.in_flight and (not stream or any(each.chunks_received for each in leases))
    )
    assert (await corral.chat()).answer.text == answer_to("hi")
    assert ((await low).answer.text, (await low).answer.is_complete) == (answer_to("bulk"), True)
    assert await corral.metric("corral_preemptions_total") == 1


@pytest.mark.virtual
async def test_a_request_is_displaced_only_a_few_times_and_a_turn_is_stored_once(fleet):
    a, gate = await fleet.backend(), asyncio.Event()
    corral = await fleet.corral(a.entry(slots=1))

    async def hold_bulk(request):
        if b"bulk" in await request.read():
            await gate.wait()

    a.answer_with(hold_bulk)
    low = asyncio.ensure_future(corral.chat("bulk", headers=LOW | {"X-Corral-Conversation": "c"}))
    for displaced in range(3):
        await eventually(lambda displaced=displaced: len(a.log) == 2 * displaced + 1)
        await corral.chat()
    last = asyncio.ensure_future(corral.chat())
    assert not (await asyncio.wait([last], timeout=1.5))[0]
    gate.set()
    assert ((await low).answer.text, (await last).status) == (answer_to("bulk"), 200)
    assert len((await corral.get("/corral/conversations/c")).json["messages"]) == 2


@pytest.mark.virtual
async def test_a_stream_that_could_not_resume_is_never_displaced(fleet):
    a = await fleet.backend("think", tokens_per_second=10)
    corral = await fleet.corral(a.entry(slots=1))
    async with corral.stream(model="think", headers=LOW) as low:
        await corral.chat(model="think", limit=1)
        assert (await low.read()).count(b"hmm0") == 1


@pytest.mark.virtual
async def test_a_pieces_vectors_are_placed_by_their_index(fleet):
    async def backwards(request):
        texts = (await request.json())["input"]
        data = [{"index": index, "embedding": embed(text)} for index, text in enumerate(texts)]
        return web.json_response({"data": data[::-1]})

    corral = await fleet.corral(*(pair := await fleet.pair("embed")))
    for each in pair:
        each.answer_with(backwards, "/v1/embeddings")
    data = (await corral.post("/v1/embeddings", MANY)).json["data"]
    assert [(e["index"], e["embedding"]) for e in data] == [*enumerate(map(embed, TEXTS))]


@pytest.mark.virtual
@pytest.mark.parametrize("trouble", ["failing", "busy"])
async def test_a_large_call_falls_back_as_a_small_one_does(fleet, trouble):
    pair, spare = await fleet.pair("embed"), await fleet.backend("embed2")
    alias = {"target": "embed", "fallback": ["embed2"], "fallback_after": "1s"}
    corral = await fleet.corral(*(e.entry(slots=1) for e in pair), spare, aliases={"either": alias})
    for each in pair:
        if trouble == "failing":
            each.refusal = Refusal(500, "something new")
        else:
            each.hold()
    others = [corral.post("/api/embed", {"model": "embed", "input": "x"}) for _ in range(4)]
    busy = asyncio.gather(*others, return_exceptions=True)
    await asyncio.sleep(0.1)
    reply = await corral.post("/api/embed", MANY | {"model": "either"}, {"X-Corral-Timeout": "9s"})
    busy.cancel()
    await asyncio.gather(busy, return_exceptions=True)
    assert (reply.status, reply.headers.get("X-Corral-Degraded")) == (200, "fallback=embed2")
