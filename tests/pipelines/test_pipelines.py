import asyncio
import json

import pytest
from aiohttp import web

from simulator.answers import CHATTING
from simulator.inference import Sabotage
from simulator.language import answer_to
from simulator.wire import Refusal
from tests.support.waiting import eventually

ASK = {"name": "ask", "model": "m", "prompt": "{{ input }}"}
REPLY = {"name": "reply", "model": "m", "prompt": "{{ steps.ask }}"}


def prompts(backend):
    return [body["messages"][-1]["content"] for body in backend.bodies()]


async def echo(request):
    return web.json_response(await request.json())


async def hang(_):
    await asyncio.Event().wait()


async def fail(_):
    return web.Response(status=500, text="broken")


@pytest.fixture
async def service(fleet):
    (server := await fleet.backend()).answer_with(echo)
    server.step = {"name": "ask", "url": f"{server.url}/find?kind=a"}
    return server


@pytest.fixture
async def one(fleet):
    return await fleet.backend(slots=99)


@pytest.fixture
def run(fleet, one):
    """Starts a Corral whose pipeline `p` has these steps."""

    async def start(*steps, backends=None, timeout=None, **settings):
        pipelines = {"p": {"steps": steps, "timeout": timeout}}
        return await fleet.corral(
            *backends or [one.entry(slots=99)], pipelines=pipelines, **settings
        )

    return start


@pytest.mark.parametrize("path", CHATTING)
@pytest.mark.parametrize("stream", [True, False])
async def test_it_answers_like_any_model_with_each_step_in_its_place(fleet, run, path, stream):
    cpu, gpu = await fleet.pair()
    backends = [cpu.entry(labels=["cpu"]), gpu.entry()]
    corral = await run(ASK | {"labels": ["cpu"]}, REPLY | {"backend": gpu.name}, backends=backends)
    reply = await corral.chat("hi", path, model="P", stream=stream, limit=5)
    assert (prompts(cpu), prompts(gpu)) == (["hi"], [answer_to("hi")])
    assert (reply.answer.text, reply.answer.is_complete) == (answer_to(answer_to("hi"), 5), True)
    assert ({frame["model"] for frame in reply.answer.frames}, reply.backend) == ({"P"}, gpu.name)
    assert len(reply.answer.frames) == (6 if stream else 1)
    labels = {"pipeline": "p:latest", "step": "ask", "backend": cpu.name, "outcome": "ok"}
    assert await corral.metric("corral_pipeline_step_seconds_count", **labels) == 1


async def test_it_is_listed_shown_loaded_and_stopped(run, one):
    corral = await run(ASK)
    assert await corral.model_names() == ["m:latest", "p:latest"]
    assert (await corral.post("/api/show", {"name": "p"})).json["capabilities"] == ["completion"]
    assert (await corral.get("/v1/models/p")).json["id"] == "p"
    for fields, reason in (({}, "load"), ({"keep_alive": 0}, "unload")):
        assert (await corral.post("/api/generate", {"model": "p"} | fields)).json[
            "done_reason"
        ] == reason
    assert "answers only on" in (await corral.post("/api/embed", {"model": "p"})).json["error"]
    assert not one.log


async def test_a_step_with_no_prompt_gets_the_whole_conversation(run, one):
    corral = await run({"name": "reply", "model": "m", "system": "About {{ messages | length }}"})
    for text in ("one", "two"):
        await corral.chat(text, model="p", headers={"X-Corral-Conversation": "id"})
    system, *history = [each["content"] for each in one.bodies()[-1]["messages"]]
    assert (system, history[::2]) == ("About 3", ["one", "two"])


async def test_text_is_data_everywhere(run, one, service):
    body = {"q": "{{ input }}", "around": "<{{ input }}>", "n": 1, "items": ["{{ 1 + 1 }}"]}
    corral = await run(
        service.step | {"body": body}, REPLY | {"prompt": "{{ steps.ask.q }}{{ steps.ask.items }}"}
    )
    hostile = '"}, "x": "{{ 7 * 7 }} {% raw %} \\ \n ../?a=é'
    assert (await corral.chat(hostile, model="p")).status == 200
    assert service.bodies("/find?kind=a") == [
        {"q": hostile, "around": f"<{hostile}>", "n": 1, "items": [2]}
    ]
    assert prompts(one) == [f"{hostile}[2]"]


async def test_a_models_json_is_read_by_field_and_when_skips(run, one):
    async def classify(request):
        content = json.dumps({"hard": "hard" in await request.text()})
        wants_json = "format" in await request.json()
        return (
            web.json_response({"message": {"content": content}, "done": True})
            if wants_json
            else None
        )

    one.answer_with(classify)
    think = {"name": "think", "model": "m", "prompt": "think", "when": "steps.ask.hard"}
    corral = await run(ASK | {"format": "json"}, think, REPLY | {"prompt": "[{{ steps.think }}]"})
    for text in ("easy", "hard"):
        assert "X-Corral-Degraded" not in (await corral.chat(text, model="p")).headers
    assert prompts(one) == ["easy", "[]", "hard", "think", f"[{answer_to('think')}]"]


async def test_independent_steps_and_items_run_at_once_and_come_back_in_order(run, one):
    each = ASK | {"name": "each", "for_each": "input.split()", "prompt": "{{ index }} {{ item }}"}
    corral = await run(ASK, each, REPLY | {"prompt": "{{ steps.each | join('|') }}"})
    gate, call = one.hold(), asyncio.create_task(corral.chat("x y z", model="p"))
    await eventually(lambda: len(one.log) == 4)
    gate.set()
    await call
    assert prompts(one)[-1] == "|".join(map(answer_to, ["0 x", "1 y", "2 z"]))
    refused = await corral.chat("x " * 1001, model="p")
    assert (refused.status, "the limit is 1,000" in refused.json["error"]) == (413, True)


@pytest.mark.parametrize(
    ("handler", "status", "cause"),
    [(hang, 504, "timeout of 0.3s"), (fail, 502, "status 500: broken")],
)
async def test_a_hung_or_failing_service_is_retried_then_named_or_defaulted(
    run, one, service, handler, status, cause
):
    service.answer_with(handler)
    step = service.step | {"timeout": "300ms", "retries": 1}
    failed = await (await run(step, REPLY)).chat(model="p")
    assert (failed.status, len(service.log), one.log) == (status, 2, [])
    assert failed.json["error"].startswith("pipeline p:latest, step ask: ")
    assert cause in failed.json["error"]

    degraded = await (await run(step | {"default": "none"}, REPLY)).chat(model="p")
    assert (degraded.headers["X-Corral-Degraded"], prompts(one)) == ("default=ask", ["none"])


async def test_a_slow_step_is_waited_for_and_a_last_service_step_answers(run, service):
    async def slowly(_):
        await asyncio.sleep(0.4)
        return web.Response(text="plain words")

    service.answer_with(slowly)
    answer = (await (await run(service.step)).chat(path="/v1/chat/completions", model="p")).answer
    assert (answer.text, answer.is_complete, len(service.log)) == ("plain words", True, 1)


async def test_a_hung_model_step_is_retried_elsewhere_by_the_relay(fleet, run):
    hung, valid = await fleet.pair()
    hung.hold()
    corral = await run(ASK | {"timeout": "1s", "retries": 2}, backends=[hung, valid.entry(tier=1)])
    assert (await corral.chat(model="p")).answer.text == answer_to("hi")


@pytest.mark.parametrize("retries", [0, 2])
async def test_a_model_step_has_exactly_its_retries(run, one, retries):
    one.refusal = Refusal(500, "something new")
    failed = await (await run(ASK | {"retries": retries}, REPLY)).chat(model="p")
    assert (failed.status, len(one.log)) == (502, retries + 1)


async def test_a_backend_that_dies_in_any_step_costs_nothing(fleet, run):
    dying, valid = await fleet.pair()
    dying.inference.sabotage = Sabotage("cut", 3, times=9)
    corral = await run(ASK, REPLY, backends=[dying, valid.entry(tier=1)])
    assert (await corral.chat(model="p")).answer.text == answer_to(answer_to("hi"))
    assert await corral.metric("corral_continuations_total") == 1


@pytest.mark.parametrize("ending", ["hang-up", "deadline", "timeout"])
async def test_every_running_step_is_cancelled(fleet, run, service, ending):
    slow = await fleet.backend(tokens_per_second=0.001)
    service.answer_with(hang)
    steps = service.step | {"default": ""}, ASK | {"name": "other"}, REPLY
    corral = await run(*steps, backends=[slow], timeout="500ms" if ending == "timeout" else None)
    if ending == "hang-up":
        _, writer = await corral.start_raw(model="p")
        await eventually(lambda: slow.in_flight and service.log)
        writer.close()
    else:
        headers = {"X-Corral-Timeout": "500ms"} if ending == "deadline" else {}
        assert (await corral.chat(model="p", headers=headers)).status == 504
    await eventually(lambda: corral.metric("corral_pipeline_step_seconds_count", step="other"))
    assert await corral.metric("corral_pipeline_step_seconds_count", outcome="cancelled") == 2
    await eventually(lambda: not slow.in_flight)


async def test_200_pipelines_on_one_slot_finish_and_started_ones_go_first(run, one):
    steps = ASK, REPLY | {"name": "middle"}, REPLY | {"prompt": "last {{ steps.middle }}"}
    corral = await run(*steps, backends=[one.entry(slots=1)])
    gate, calls = one.hold(), asyncio.ensure_future(corral.chats(200, model="p"))
    await eventually(lambda: corral.core.scheduler.queued == 199)
    gate.set()
    assert all(reply.answer.is_complete for reply in await calls)
    changes = [each.startswith("number") - each.startswith("last") for each in prompts(one)]
    assert max(sum(changes[:end]) for end in range(600)) <= 5
    assert one.most_in_flight == 1


async def test_rights_apply_to_the_pipelines_name(run):
    corral = await run(ASK, clients=[{"name": "x", "networks": ["127.0.0.1"], "models": ["p"]}])
    assert [(await corral.chat(model=model)).status for model in "pm"] == [200, 403]


async def test_the_callers_labels_and_images_reach_the_steps(fleet, run):
    anywhere, eu = await fleet.pair()
    backends = [anywhere.entry(labels=["gpu"]), eu.entry(labels=["gpu", "eu"])]
    corral = await run(ASK | {"labels": ["gpu"]}, backends=backends)
    messages = [{"role": "user", "content": "see", "images": ["QQ=="]}]
    await corral.chat(model="p", messages=messages, headers={"X-Corral-Labels": "eu"})
    assert [body["messages"] for body in eu.bodies()] == [messages]


@pytest.mark.parametrize(
    ("step", "cause"),
    [({"prompt": "{{ input.title }}"}, "no field 'title'"), ({"model": "absent"}, "not found")],
)
async def test_a_missing_field_or_model_is_the_pipelines_error(run, step, cause):
    failed = await (await run(ASK | step)).chat(model="p")
    assert (failed.status, cause in failed.json["error"]) == (502, True)


async def test_the_clients_nulls_reach_the_model(run, one):
    corral = await run({"name": "reply", "model": "m"})
    call = {"function": {"name": "find", "arguments": {"near": None}}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": "hi"}]
    schema = {"type": "object", "properties": {"a": {"const": None}}}
    await corral.chat(model="p", messages=messages, format=schema)
    assert one.bodies()[0].items() >= {"messages": messages, "format": schema}.items()


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions"])
async def test_its_input_is_found_in_keys_of_any_case(run, one, path):
    messages = [{"Role": "User", "Content": "hello", "Images": None}]
    await (await run(ASK)).chat(path=path, model="p", messages=messages)
    assert prompts(one) == ["hello"]


async def test_the_inputs_images_go_with_it_even_if_it_is_not_the_last_message(run, one):
    asked = {"role": "user", "content": "see", "images": ["QQ=="]}
    await (await run(ASK)).chat(model="p", messages=[asked, {"role": "assistant", "content": "A"}])
    assert one.bodies()[0]["messages"] == [asked]


async def test_wishes_made_on_v1_reach_the_last_step_or_are_named(run, one):
    wishes = {"reasoning_effort": "none", "logprobs": True, "top_logprobs": 2, "n": 2}
    reply = await (await run(ASK)).chat(path="/v1/chat/completions", model="p", **wishes)
    assert one.bodies()[0].items() >= {"think": False, "logprobs": True, "top_logprobs": 2}.items()
    assert reply.headers["X-Corral-Degraded"] == "ignored=n"


@pytest.mark.parametrize(("own", "said"), [(None, None), ("json", "ignored=format")])
async def test_a_format_that_the_last_step_overrules_is_named(run, own, said):
    corral = await run(ASK | {"format": own})
    reply = await corral.chat(model="p", format={"type": "object"})
    assert reply.headers.get("X-Corral-Degraded") == said


async def test_the_input_is_the_whole_message_when_text_comes_between_its_images(run, one):
    def image(data):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    first, second = ({"type": "text", "text": text} for text in ("Is this", "older than this?"))
    asked = {"role": "user", "content": [first, image("QQ=="), second, image("Qg==")]}
    messages = [{"role": "user", "content": "earlier"}, asked]
    await (await run(ASK)).chat(path="/v1/chat/completions", model="p", messages=messages)
    whole = {"role": "user", "content": "Is this\n\nolder than this?", "images": ["QQ==", "Qg=="]}
    assert one.bodies()[0]["messages"] == [whole]


@pytest.mark.parametrize(
    "lazy",
    [
        "messages | map(attribute='content')",
        "input.split() | unique",
        "input.split() | reverse",
        "{'a': input}.values()",
    ],
)
async def test_a_lazy_list_is_shown_like_any_other(run, one, lazy):
    await (await run(ASK | {"prompt": "See {{ " + lazy + " }}"})).chat("hi", model="p")
    assert prompts(one) == ['See ["hi"]']


async def test_an_expression_keeps_its_type_whatever_braces_it_holds(run, service):
    body = {"one": "{{ {'match': {'text': input}} }}", "two": "{{ 1 }}{{ 2 }}", "own": "{{ 1 }} }}"}
    await (await run(service.step | {"body": body})).chat("hi", model="p")
    sent = {"one": {"match": {"text": "hi"}}, "two": "12", "own": "1 }}"}
    assert service.bodies("/find?kind=a") == [sent]


@pytest.mark.parametrize(
    ("own", "text", "said"),
    [
        ({}, "half of", "cut=ask"),
        ({"num_predict": 99}, "half of", "cut=ask"),
        ({"num_predict": 2}, "as asked", None),
        ({"num_predict": 2}, "", "cut=ask"),  # it all went on thought
    ],
)
async def test_a_step_whose_answer_was_cut_short_is_named(run, one, own, text, said):
    async def stop_early(_):
        ending = {"done": True, "done_reason": "length", "eval_count": 2}
        return web.json_response({"message": {"content": text}} | ending)

    one.answer_with(stop_early)
    corral = await run(ASK | {"options": own}, REPLY)
    reply = await corral.chat(model="p", stream=False)
    assert (reply.status, reply.headers.get("X-Corral-Degraded")) == (200, said)
