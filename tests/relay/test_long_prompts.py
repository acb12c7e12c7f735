"""A prompt goes where it fits. If it fits nowhere, it is refused, or cut with a warning."""

import asyncio
import json
from random import Random

import pytest
import zstandard
from aiohttp import web

from simulator.answers import CHATTING, GENERATING, body_for
from simulator.inference import Sabotage
from simulator.language import answer_to, embed
from simulator.other_servers import SimulatedLlamaCpp
from simulator.spec import NEW, OLD
from tests.support.fleet import each_generation
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual

REFUSE = {"overflow": "refuse"}
TOO_LONG = "tokens > 512 maximum. This model's maximum context length is 512 tokens."
EMBEDDING = ["/api/embed", "/v1/embeddings"]
ICON = {"url": "data:image/png;base64,QUJD"}
start = asyncio.ensure_future


def words(count, ending="end"):
    """With the template, a chat of this has two tokens more."""
    return "word " * (count - 1) + ending


def degraded(reply):
    return reply.headers.get("x-corral-degraded")


def vectors(reply):
    return reply.json.get("embeddings") or [each["embedding"] for each in reply.json["data"]]


async def small_and_large(fleet, *models, **settings):
    """The small one is preferred, and nothing is known of either."""
    a, b = await fleet.backend(*models, context=256), await fleet.backend(*models, context=512)
    return a, b, await fleet.corral(a, b.entry(tier=1), **settings)


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("versions", [[OLD, NEW], [NEW, OLD]])
async def test_it_goes_where_it_fits_from_the_first_request(fleet, path, stream):
    _, _, corral = await small_and_large(fleet, retries={"attempts": 1})
    reply = await corral.chat(words(510), path, stream=stream)
    assert (reply.backend, degraded(reply)) == ("b", None)
    assert (reply.answer.text, reply.answer.is_complete) == (answer_to(words(510)), True)
    assert await corral.metric("corral_failed_attempts_total") == 0


async def test_once_contexts_are_known_it_goes_straight_there_also_after_a_restart(fleet):
    a, b, corral = await small_and_large(fleet)
    await corral.chat(words(400))
    await asyncio.sleep(1)
    await corral.stop()
    for each in (a, b):
        each.inference.machine.runners.clear()
        each.log.clear()
    corral = await fleet.corral(a, b.entry(tier=1))
    assert ((await corral.chat(words(400))).backend, a.log, len(b.log)) == ("b", [], 1)


@pytest.mark.parametrize("new", [128, 1024])
async def test_a_context_that_changes_is_found(fleet, new):
    a, _, corral = await small_and_large(fleet)
    await corral.chat(words(400))
    await corral.chat(words(100))
    await asyncio.sleep(1)
    await a.kill()
    await eventually(lambda: corral.has_states(a="down"))
    a.spec.context = new
    await a.start()
    await eventually(lambda: corral.has_states(a="up"))
    text = "a " * 130 if new == 128 else words(400)
    reply = await corral.chat(text, "/v1/chat/completions")
    assert (reply.backend, reply.answer.text) == ("b" if new == 128 else "a", answer_to(text))


async def test_a_context_that_someone_else_loaded_is_not_trusted(fleet):
    a = await fleet.backend(context=512)
    await fleet.client(a.url).chat(options={"num_ctx": 32768})
    assert degraded(await (await fleet.corral(a)).chat(words(600))) == "truncated"


@pytest.mark.parametrize("context", [512, 1024])
async def test_a_cut_stream_goes_on_only_where_its_prompt_fits(fleet, context):
    a, b = await fleet.backend(context=1024), await fleet.backend(context=context)
    corral = await fleet.corral(a, b.entry(tier=1), queue={"outage_grace": 0})
    a.inference.sabotage = Sabotage("stall", after_tokens=3)
    messages = [{"role": "user", "content": text} for text in (words(600), "so?")]
    asking = start(corral.chat(messages=messages))
    await asyncio.sleep(1)
    await a.kill()
    answer = (await asking).answer
    if context == 1024:
        assert answer.text == (await fleet.client(b.url).chat(messages=messages)).answer.text
    else:
        assert (answer.error.startswith("the answer was cut"), len(answer.text.split())) == (
            True,
            3,
        )


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [True, False])
async def test_by_default_it_is_cut_on_the_largest_context_and_says_so(fleet, path, stream, caplog):
    _, _, corral = await small_and_large(fleet, clients=[{"name": "ana", "key": "k"}])
    key = {"X-Api-Key": "k"}
    reply = await corral.chat(words(511), path, key, stream=stream)
    assert (reply.backend, degraded(reply), reply.answer.is_complete) == ("b", "truncated", True)
    status = await corral.status(key)
    assert any("ana's prompts for m" in e and "OLLAMA_CONTEXT" in e for e in status["warnings"])
    metrics = (await corral.get("/metrics", key)).body.decode()
    assert 'corral_truncated_total{client="ana",model="m:latest"} 1.0' in metrics
    assert 'corral_problem{backend="",kind="truncated"} 1.0' in metrics
    await eventually(lambda: "prompts for m:latest are being cut" in caplog.text)


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions", "/v1/messages"])
async def test_dropping_old_messages_is_a_cut_too(fleet, path):
    corral = await fleet.corral(await fleet.backend(context=512))
    said = zip(("user", "assistant", "user"), (words(700), "ok", "so?"), strict=True)
    messages = [{"role": role, "content": text} for role, text in said]
    assert degraded(await corral.chat(path=path, messages=messages)) == "truncated"


@pytest.mark.parametrize("path", GENERATING)
@each_generation
async def test_a_refusal_has_the_words_that_make_agents_compact(fleet, path):
    _, _, corral = await small_and_large(fleet, context=REFUSE)
    reply = await corral.chat(words(600), path)
    assert (reply.status, reply.headers["x-corral-error"]) == (400, "context_length_exceeded")
    assert reply.answer.error.startswith("prompt is too long: ")
    assert reply.answer.error.endswith(TOO_LONG)
    if path.startswith("/v1/"):
        code = None if path == "/v1/messages" else "context_length_exceeded"
        error = reply.json["error"]
        assert (error["type"], error.get("code")) == ("invalid_request_error", code)


@pytest.mark.parametrize(
    ("path", "model", "own", "headers", "status"),
    [
        ("/api/chat", "m", {}, {}, 400),
        ("/api/chat", "m", {"truncate": True}, {}, 200),
        ("/v1/responses", "m", {"truncation": "auto"}, {}, 200),
        ("/v1/messages", "m", {}, {"X-Corral-Overflow": "warn"}, 200),
        ("/v1/messages", "lenient", {}, {}, 200),
        ("/v1/messages", "lenient", {}, {"X-Corral-Overflow": "refuse"}, 400),
        ("/api/chat", "lenient", {"truncate": False}, {"X-Corral-Overflow": "warn"}, 400),
        ("/v1/responses", "lenient", {"truncation": "disabled"}, {}, 400),
        ("/api/chat", "lenient", {}, {"X-Corral-Overflow": "maybe"}, 400),
    ],
)
async def test_whose_word_decides(fleet, path, model, own, headers, status):
    aliases = {"lenient": {"target": "m", "options": {"num_ctx": 300}, "overflow": "warn"}}
    corral = await fleet.corral(await fleet.backend(context=512), context=REFUSE, aliases=aliases)
    reply = await corral.chat(words(600), path, headers, model=model, **own)
    assert (reply.status, degraded(reply)) == (status, "truncated" if status == 200 else None)


@pytest.mark.parametrize("path", EMBEDDING)
@pytest.mark.parametrize("others", [0, 99], ids=["whole", "split"])
async def test_texts_for_vectors_get_the_same_policy(fleet, path, others):
    _, _, corral = await small_and_large(fleet, "embed")

    def ask(text, **headers):
        return corral.post(path, {"model": "embed", "input": ["hi"] * others + [text]}, headers)

    fits = await ask(words(512))
    assert (vectors(fits)[-1], degraded(fits)) == (embed(words(512)), None)
    assert degraded(await ask(words(513))) == "truncated"
    assert TOO_LONG in (await ask(words(513), **{"X-Corral-Overflow": "refuse"})).answer.error


async def test_a_compressed_text_for_vectors_is_judged_by_its_real_length(fleet):
    corral = await fleet.corral(await fleet.backend("embed", context=512))
    body = zstandard.compress(json.dumps({"model": "embed", "input": words(600)}).encode())
    headers = {"Content-Encoding": "zstd", "X-Corral-Overflow": "refuse"}
    reply = await corral.post("/v1/embeddings", body, headers)
    assert (reply.status, reply.headers.get("x-corral-error")) == (400, "context_length_exceeded")


async def test_a_pipeline_says_that_a_step_was_cut(fleet):
    steps = [{"name": "read", "model": "m"}, {"name": "say", "model": "m", "prompt": "hi"}]
    corral = await fleet.corral(await fleet.backend(context=512), pipelines={"p": {"steps": steps}})
    assert degraded(await corral.chat(words(600), model="p")) == "truncated"


@pytest.mark.parametrize("path", GENERATING)
async def test_a_prompt_that_fits_costs_no_further_request(fleet, path):
    a, random = await fleet.backend(context=4096), Random(1)
    corral = await fleet.corral(a)
    lengths = [random.randint(1, 4094) for _ in range(20)]
    for length in lengths:
        assert (await corral.chat(words(length), path)).answer.text == answer_to(words(length))
    assert len(a.log) == len(lengths)
    await asyncio.sleep(1)
    await corral.post(path, plain := json.dumps(body_for(path, words(1000), stream=False)).encode())
    assert (a.log[-1].path, a.log[-1].body) == (path, plain), "one that plainly fits is unchanged"


async def test_a_request_that_cannot_be_translated_is_tried_first_and_then_passed_on(fleet):
    a = await fleet.backend(context=512)
    corral, path = await fleet.corral(a), "/v1/chat/completions"
    assert degraded(await corral.chat(words(500), path, logprobs=True)) is None
    assert [each.path for each in a.log] == ["/api/chat", path]
    assert degraded(await corral.chat(words(600), path, logprobs=True)) == "truncated"


async def test_garbage_is_not_hidden_by_the_translation(fleet):
    a, b = await fleet.backend(version=OLD), await fleet.backend()
    corral = await fleet.corral(a, b.entry(tier=1))
    a.inference.sabotage = Sabotage("garbage", after_tokens=0)
    reply = await corral.chat(words(500), "/v1/responses", stream=False)
    assert (reply.backend, reply.answer.text) == ("b", answer_to(words(500)))


async def test_a_template_that_adds_much_is_allowed_for(fleet, monkeypatch):
    monkeypatch.setattr("simulator.language._ANSWER_STARTS", "system " * 400 + "<|assistant|>")
    corral = await fleet.corral(await fleet.backend(context=512))
    await corral.chat()
    await asyncio.sleep(1)
    assert degraded(await corral.chat(words(115))) == "truncated"


async def test_max_context_lowers_what_a_client_asks_of_a_machine(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a.entry(max_context=512), b.entry(tier=1))
    options = {"num_ctx": 8192, "temperature": 0}
    assert (await corral.chat(options=options)).backend == "a"
    assert a.bodies()[0]["options"] == {"num_ctx": 512, "temperature": 0}
    assert (await corral.chat(words(600), options=options)).backend == "b"


@pytest.mark.parametrize(("name", "window"), [("m", 512), ("long", 8192), ("too-long", 16384)])
async def test_descriptions_give_the_window_that_is_served(fleet, name, window):
    a, b = await fleet.backend(context=256), await fleet.backend(context=512, num_predict=9)
    sizes = {"long": 8192, "too-long": 99_999}
    aliases = {k: {"target": "m", "options": {"num_ctx": v}} for k, v in sizes.items()}
    entries = b.entry(max_context=16384), a.entry(max_context=1024)
    corral = await fleet.corral(*entries, aliases=aliases)
    await corral.chat(words(600))
    await asyncio.sleep(1)
    shown = (await corral.post("/api/show", {"model": name}, {"X-Corral-Backend": "b"})).json
    assert shown["parameters"].split() == ["num_predict", "9", "num_ctx", str(window)]
    assert shown["model_info"]["simulated.context_length"] == window
    listed = {each["id"]: each for each in (await corral.get("/v1/models")).json["data"]}
    alone = (await corral.get(f"/v1/models/{name}")).json
    assert listed[f"{name}:latest"]["context_length"] == alone["max_model_len"] == window


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/v1/responses/input_tokens"])
@pytest.mark.parametrize("can_count", [True, False])
async def test_tokens_are_counted_without_a_slot(fleet, path, can_count):
    a = await (fleet.other(SimulatedLlamaCpp, "m") if can_count else fleet.backend())
    corral = await fleet.corral(a.entry(slots=1), extra_routes=[path])
    await corral.chat(words(2000))
    a.inference.sabotage = Sabotage("stall", after_tokens=1)
    body = body_for(path.rpartition("/")[0], words(1000), stream=None)
    async with corral.stream():
        tokens = (await corral.post(path, body)).json["input_tokens"]
    assert tokens == 1002 if can_count else 990 < tokens < 1010
    assert (await corral.post(path, body | {"model": "absent"})).status == 404


@pytest.mark.parametrize("kind", ["ollama", "llama.cpp"])
async def test_a_refusal_comes_before_any_heartbeat_where_that_can_be_known(fleet, kind):
    spec = {"context": 512, "tokens_per_second": 2}
    a = await (
        fleet.backend(**spec) if kind == "ollama" else fleet.other(SimulatedLlamaCpp, **spec)
    )
    corral = await fleet.corral(a.entry(slots=1), context=REFUSE, timeouts={"heartbeat": "1s"})
    busy = start(corral.chat("in 40 words"))
    await asyncio.sleep(2)
    history = [{"role": "user", "content": text} for text in (words(600), "so?")]
    assert (await corral.chat(path="/v1/messages", messages=history)).status == 400
    close = await corral.chat(words(510), "/v1/messages")
    assert close.answer.text == answer_to(words(510)), "nothing is refused on an estimate"
    await busy


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
async def test_after_a_heartbeat_a_refusal_keeps_its_code(fleet, path):
    a = await fleet.backend(context=512, load_seconds=3)
    corral = await fleet.corral(a, context=REFUSE, timeouts={"heartbeat": "1s"})
    reply = await corral.chat(words(600), path)
    assert (reply.status, reply.answer.frames[-1]["error"]["code"]) == (
        200,
        "context_length_exceeded",
    )


async def test_a_spent_quota_has_the_code_that_stops_codex(fleet):
    clients = [{"name": "k", "key": "k", "tokens_per_day": 1}]
    corral, key = await fleet.corral(await fleet.backend(), clients=clients), {"X-Api-Key": "k"}
    await corral.chat(headers=key)
    error = (await corral.chat(path="/v1/responses", headers=key)).json["error"]
    assert error["type"] == error["code"] == "insufficient_quota"


async def test_llama_cpp_answers_what_fits_whatever_num_ctx_says(fleet):
    corral = await fleet.corral((await fleet.other(SimulatedLlamaCpp, context=512)).entry())
    assert (await corral.chat(options={"num_ctx": 8192})).answer.text == answer_to("hi")
    error = (await corral.chat(words(600))).answer.error
    assert error.startswith("prompt is too long: 602 tokens > 512"), "it cannot cut"


@pytest.mark.parametrize("path", CHATTING)
async def test_slots_that_share_a_context_take_fewer_long_prompts_at_a_time(fleet, path):
    spec = {"context": 1024, "slots": 4, "shares_context": True, "tokens_per_second": 10}
    a = await fleet.other(SimulatedLlamaCpp, **spec)
    corral = await fleet.corral(a.entry(), retries={"attempts": 1})
    for _ in range(2):
        a.served = 0
        replies = await asyncio.gather(*(corral.chat(words(486), path) for _ in range(4)))
        assert {each.answer.text for each in replies} == {answer_to(words(486))}
    assert a.served == 4, "the second time, none has to be sent again"
    a.most_in_flight = 0
    await corral.chats(4, path=path)
    assert a.most_in_flight == 4


@pytest.mark.parametrize("overflow", ["warn", "refuse"])
async def test_a_fallback_that_is_too_small_is_passed_over(fleet, overflow):
    a = await fleet.backend("big", context=4096, tokens_per_second=2)
    b = await fleet.backend("small", context=512)
    alias = {"target": "big", "fallback": "small", "fallback_after": "1s"}
    corral = await fleet.corral(
        a.entry(slots=1), b, context={"overflow": overflow}, aliases={"x": alias}
    )
    busy = start(corral.chat("in 20 words", model="big"))
    await asyncio.sleep(1)
    reply = await corral.chat(words(1000), model="x")
    assert (reply.status, reply.backend, degraded(reply)) == (200, "a", None)
    await busy


def failing(status, error):
    async def answer(request):
        return web.json_response({"error": error}, status=status)

    return answer


@pytest.mark.parametrize(("overflow", "status"), [("warn", 200), ("refuse", 400)])
@pytest.mark.parametrize(
    "failure", [(503, "server busy"), (500, "model requires more system memory (9 GiB)")]
)
async def test_a_backend_that_is_tried_on_the_off_chance_cannot_fail_it(
    fleet, overflow, status, failure
):
    _, b, corral = await small_and_large(fleet, context={"overflow": overflow})
    b.answer_with(failing(*failure), "/api/chat")
    assert (await corral.chat(words(1000))).status == status
    assert len(b.log) == 1


async def test_a_remembered_context_is_asked_before_a_refusal(fleet):
    a, b, corral = await small_and_large(fleet)
    await corral.chat(words(400))
    await asyncio.sleep(7)
    await corral.stop()
    await a.kill()
    a.spec.context = 8192
    await a.start()
    reply = await (await fleet.corral(a, b, context=REFUSE)).chat(words(1000))
    assert (reply.status, reply.backend) == (200, "a")


async def test_a_prompt_that_could_not_be_cut_is_not_counted_as_cut(fleet):
    corral = await fleet.corral(await fleet.backend("embed", context=512))
    reply = await corral.post("/api/embeddings", {"model": "embed", "prompt": words(900)})
    assert (reply.status, degraded(reply)) == (400, None)
    assert await corral.metric("corral_truncated_total") == 0


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/messages", {"output_config": {"format": {"type": "json_schema"}}}),
        ("/v1/responses", {"tools": [{"type": "custom", "name": "docs"}]}),
        ("/v1/chat/completions", {"response_format": {"type": "text", "schema": {"const": None}}}),
        ("/v1/chat/completions", {"new_in_ollama": 1}),
    ],
)
async def test_what_translation_would_change_is_checked_and_then_sent_as_it_came(
    fleet, path, fields
):
    corral = await fleet.corral(a := await fleet.backend(context=512), context=REFUSE)
    assert (await corral.chat(words(500), path, **fields)).status == 200
    assert [each.path for each in a.log] == ["/api/chat", path]
    assert json.loads(a.log[-1].body).items() >= fields.items()
    assert (await corral.chat(words(600), path, **fields)).status == 400


@pytest.mark.parametrize(("model", "sent"), [("think", ["low"] * 2), ("m", ["low", None, None])])
async def test_an_effort_reaches_a_model_that_can_think_and_fails_no_other(fleet, model, sent):
    corral = await fleet.corral(a := await fleet.backend(model, context=512))
    fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    for _ in range(2):
        assert (await corral.chat(words(400), "/v1/messages", model=model, **fields)).status == 200
    assert [json.loads(each.body).get("think") for each in a.log] == sent


async def test_an_image_is_not_taken_for_a_long_template(fleet):
    corral = await fleet.corral(a := await fleet.backend(context=4096))
    await corral.chat()

    async def read_an_image(request):
        done = {"done": True, "prompt_eval_count": 4000, "eval_count": 1}
        return web.json_response({"message": {"role": "assistant", "content": "A cat"}} | done)

    a.answer_with(read_an_image, "/api/chat")
    await corral.chat(messages=[{"role": "user", "content": "?", "images": ["QUJD"]}], stream=False)
    await asyncio.sleep(1)
    await corral.chat(words(100), "/v1/chat/completions")
    assert a.log[-1].path == "/v1/chat/completions"


@pytest.mark.parametrize(
    ("path", "message", "is_checked"),
    [
        ("/api/chat", {"content": "?", "images": ["QUJD"]}, True),
        ("/v1/chat/completions", {"content": [{"type": "image_url", "image_url": ICON}]}, True),
        ("/v1/messages", {"content": [{"type": "image", "source": {"data": "QUJD"}}]}, True),
        ("/api/chat", {"content": 'an "image"', "images": []}, False),
        ("/api/chat", {"content": "?", "images": None}, False),
    ],
)
async def test_a_small_image_may_take_many_tokens_and_is_not_left_to_be_cut(
    fleet, path, message, is_checked
):
    corral = await fleet.corral(a := await fleet.backend(context=4096))
    await corral.chat()
    await asyncio.sleep(1)
    assert (await corral.chat(path=path, messages=[{"role": "user"} | message])).status == 200
    assert (json.loads(a.log[1].body).get("truncate") is False) == is_checked


async def test_a_cloud_models_tokens_are_estimated(fleet):
    corral = await fleet.corral(await fleet.backend(), allow_cloud=True)
    body = {"model": "m:cloud", "messages": [{"role": "user", "content": words(400)}]}
    assert 200 < (await corral.post("/v1/messages/count_tokens", body)).json["input_tokens"] < 800


@pytest.mark.parametrize(("batch", "truncate"), [(64, False), (512, None), (0, None)])
async def test_a_text_that_may_be_over_its_own_batch_is_not_left_to_be_cut(fleet, batch, truncate):
    corral = await fleet.corral(a := await fleet.backend("embed", context=512))
    body = {"model": "embed", "input": "a " * 100, "options": {"num_batch": batch}}
    assert (await corral.post("/api/embed", body)).status == 200
    assert json.loads(a.log[-1].body).get("truncate") is truncate
