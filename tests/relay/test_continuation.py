"""Failures in mid-stream."""

import ollama
import openai
import pytest

from simulator.answers import CHATTING, GENERATING, Answer
from simulator.dialects import BY_PATH
from simulator.inference import Sabotage
from simulator.language import CALL_A_TOOL, answer_to
from simulator.spec import MIDDLE, NEW, OLD
from simulator.wire import Refusal
from tests.support.fleet import each_generation, line, open_stream

QUESTION = [{"role": "user", "content": "hi"}]


MODELS = ("m", "open", "think", "think-open")
PICTURED = [{"role": "user", "content": "hi", "images": ["AA=="]}]
THOUGHT = "hmm0 hmm1 hmm2 hmm3 hmm4 hmm5"


def tools_for(path):
    if path == "/v1/messages":
        return [{"name": "weather", "input_schema": {"type": "object"}}]
    described = {"name": "weather", "parameters": {"type": "object"}}
    return [
        {"type": "function"} | (described if path == "/v1/responses" else {"function": described})
    ]


async def cut_fleet(fleet, how="cut", after=4, settings=None, **b_spec):
    a, b = await fleet.backend(*MODELS), await fleet.backend(*MODELS, **b_spec)
    a.inference.sabotage = Sabotage(how, after, times=99)
    return a, b, await fleet.corral(a, b.entry(tier=1), **settings or {})


def say(backend, *frames):
    async def speak(request):
        await (response := await open_stream(request)).write(b"".join(frames))
        return response

    backend.answer_with(speak, "/api/chat")


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize(
    ("how", "versions"),
    [
        ("cut", [MIDDLE]),
        ("crash", [OLD]),
        ("crash", [NEW]),
        ("end", [OLD]),
        ("stall", [NEW]),
    ],
)
async def test_a_cut_stream_goes_on_elsewhere_as_if_nothing_had_happened(fleet, path, how):
    _, _, corral = await cut_fleet(fleet, how, settings={"timeouts": {"stall": "400ms"}})
    usage = {"stream_options": {"include_usage": True}}
    answer = (await corral.chat("hi", path, **usage)).answer
    uncut = (await corral.chat("hi", path, {"X-Corral-Backend": "b"}, **usage)).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi"), True)
    assert set(answer.frames[5]) <= set(uncut.frames[5])
    assert len({frame.get("id") for frame in answer.frames}) == 1
    for total in ("usage", "eval_count", "prompt_eval_count"):
        assert answer.frames[-1].get(total) == uncut.frames[-1].get(total)
    assert await corral.metric("corral_tokens_total", kind="completion") == 24
    assert await corral.metric("corral_failed_attempts_total", backend="a") == 1


@pytest.mark.parametrize(
    ("within", "attempts", "survives"), [(60, 3, True), (0, 3, False), (60, 1, False)]
)
async def test_machines_that_go_down_together_cost_a_stream_one_attempt(
    fleet, monkeypatch, within, attempts, survives
):
    monkeypatch.setattr("app.relay.retries._SAME_OUTAGE_WITHIN", within)
    backends = [await fleet.backend() for _ in range(4)]
    for backend in backends[:3]:
        backend.inference.sabotage = Sabotage("cut", 2, times=99)
    entries = [each.entry(tier=tier) for tier, each in enumerate(backends)]
    answer = (await (await fleet.corral(*entries, retries={"attempts": attempts})).chat()).answer
    assert (answer.is_complete, answer.text == answer_to("hi")) == (survives, survives)
    assert survives or "within retries.attempts" in answer.error


@pytest.mark.parametrize("model", ["m", "think"], ids=["in text", "in thought"])
@pytest.mark.parametrize(
    "refusal",
    [
        Refusal(503, "server busy, please try again."),
        Refusal(500, "model requires more system memory than is available"),
        Refusal(404, "model not found"),
        Refusal(500, "something new"),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_one_well", [True, False])
async def test_a_refusal_to_go_on_costs_a_stream_no_attempt(fleet, model, refusal, is_one_well):
    first, *others = [await fleet.backend(model) for _ in range(5)]
    entries = [each.entry(tier=tier) for tier, each in enumerate([first, *others])]
    corral = await fleet.corral(*entries)
    first.inference.sabotage = Sabotage("cut", 2, times=99)
    for backend in others[:3] if is_one_well else others:
        backend.refusal = refusal
    answer = (await corral.chat(model=model)).answer
    assert (answer.is_complete, answer.text == answer_to("hi")) == (is_one_well, is_one_well)
    for name in "bcd":
        assert await corral.metric("corral_failed_attempts_total", backend=name) == 1


@pytest.mark.parametrize("path", CHATTING)
@pytest.mark.parametrize("limit", [4, 7])
async def test_the_token_limit_covers_both_legs(fleet, path, limit):
    _, _, corral = await cut_fleet(fleet)
    answer = (await corral.chat("hi", path, limit=limit)).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi", limit), True)
    assert "length" in str(answer.frames[-1])


@each_generation
async def test_sampling_options_carry_over(fleet):
    _, b, corral = await cut_fleet(fleet)
    await corral.chat(path="/v1/chat/completions", max_completion_tokens=9, stop="END", seed=3)
    defaults = {} if b.spec.is_new else {"temperature": 1, "top_p": 1}
    (raw,) = b.bodies("/api/generate")
    assert raw["options"] == defaults | {"seed": 3, "stop": ["END"], "num_predict": 5}


async def test_a_second_leg_keeps_the_requests_own_limit_fields_and_headers(fleet):
    a, b, corral = await cut_fleet(fleet, after=20, num_predict=8, answer_tokens=40)
    a.spec.num_predict, a.spec.answer_tokens = 8, 40
    headers = {"X-Request-Id": "mine", "Traceparent": "t"}
    answer = (await corral.chat(headers=headers, limit=-1, runner="mlx")).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi", 40), True)
    assert b.bodies("/api/generate")[0]["runner"] == "mlx"
    assert {(each.headers["x-request-id"], each.headers["traceparent"]) for each in b.log} == {
        ("mine", "t")
    }
    a.inference.sabotage.after_tokens = 4
    assert (await corral.chat(model="open")).answer.text == answer_to("hi", 8)


async def test_a_stream_survives_two_deaths(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b.entry(tier=1), (await fleet.backend()).entry(tier=2))
    for backend in (a, b):
        backend.inference.sabotage = Sabotage("cut", 3)
    answer = (await corral.chat()).answer
    assert (answer.text, answer.frames[-1]["eval_count"]) == (answer_to("hi"), 12)


async def test_the_only_holder_continues_after_its_runner_dies(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    a.inference.sabotage = Sabotage("crash", 3)
    assert (await corral.chat()).answer.text == answer_to("hi")


async def test_a_space_at_the_cut_is_not_doubled(fleet):
    a, _, corral = await cut_fleet(fleet)
    say(a, line(answer_to("hi", 2) + " "))
    assert (await corral.chat()).answer.text == answer_to("hi")


@pytest.mark.parametrize("path", sorted(set(GENERATING) - {"/v1/completions"}))
async def test_a_stream_that_has_only_thought_runs_again_whatever_it_asks_for(fleet, path):
    _, b, corral = await cut_fleet(fleet, weights="another build")
    tools = {} if path == "/api/generate" else {"tools": tools_for(path)}
    answer = (await corral.chat(CALL_A_TOOL, path, model="think", format="json", **tools)).answer
    assert (answer.text, answer.is_complete) == (answer_to(CALL_A_TOOL), True)
    assert answer.thought.replace("\n", "") == "hmm0 hmm1 hmm2 hmm3" + THOUGHT
    assert answer.calls == ["weather"] * len(tools)
    assert len({frame.get("id") for frame in answer.frames}) == len(b.log) == 1
    made = [await corral.metric("corral_tokens_total", kind="completion", backend=n) for n in "ab"]
    assert made == [4, 18 + len(tools)]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_a_stream_that_has_only_opened_runs_again(fleet, path):
    a, _, corral = await cut_fleet(fleet)

    async def only_open(request):
        response = await open_stream(request, "text/event-stream")
        await response.write(BY_PATH[path]({"model": "m"}, a.spec).opening())
        return response

    a.answer_with(only_open)
    answer = (await corral.chat("hi", path)).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi"), True)


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("model", ["think", "think-open"])
@each_generation
async def test_a_thinking_model_goes_on_in_mid_answer(fleet, path, model):
    _, b, corral = await cut_fleet(fleet, after=9)
    answer = (await corral.chat("hi", path, model=model)).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi"), True)
    assert answer.thought == ("" if path == "/v1/completions" else THOUGHT)
    assert b.log[-1].path == ("/api/chat" if "open" in model else "/api/generate")


@pytest.mark.parametrize(
    "path", ["/api/chat", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
)
@pytest.mark.parametrize("model", MODELS)
async def test_text_with_tools_goes_on_only_where_a_call_would_still_be_parsed(fleet, path, model):
    _, _, corral = await cut_fleet(fleet, after=9)
    answer = (await corral.chat(CALL_A_TOOL, path, model=model, tools=tools_for(path))).answer
    if "open" in model:
        assert (answer.text, answer.calls) == (answer_to(CALL_A_TOOL), ["weather"])
        assert answer.is_complete
    else:
        assert "with tools" in answer.error
        assert answer_to(CALL_A_TOOL).startswith(answer.text)


@pytest.mark.parametrize(
    "path", ["/api/chat", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
)
async def test_a_tool_call_is_never_repeated(fleet, path):
    _, b, corral = await cut_fleet(fleet, after=13)
    answer = (await corral.chat(CALL_A_TOOL, path, model="open", tools=tools_for(path))).answer
    assert (answer.calls, b.log) == (["weather"], [])
    assert "cannot be continued" in answer.error


async def test_the_nulls_in_earlier_tool_calls_stay_in_the_prompt(fleet):
    _, b, corral = await cut_fleet(fleet)
    call = {"function": {"name": "weather", "arguments": {"unit": None}}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}, *QUESTION]
    reply = await corral.chat(model="open", messages=messages, tools=tools_for("/api/chat"))
    assert reply.answer.is_complete
    assert b.bodies("/api/chat")[-1]["messages"][0]["tool_calls"] == [call]


@pytest.mark.parametrize("model", MODELS)
@each_generation
async def test_text_about_an_image_goes_on_with_the_image(fleet, model):
    _, b, corral = await cut_fleet(fleet, after=9)
    assert (await corral.chat(model=model, messages=PICTURED)).answer.text == answer_to("hi")
    assert b'"AA=="' in b.log[-1].body


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"format": "json"}, "with format"),
        ({"messages": [PICTURED[0] | {"content": "[img-0]"}]}, "with images"),
    ],
)
async def test_what_cannot_safely_continue_ends_with_an_error(fleet, fields, cause):
    _, b, corral = await cut_fleet(fleet)
    answer = (await corral.chat(**fields)).answer
    assert cause in answer.error
    assert (len(answer.text.split()), b.bodies("/api/generate")) == (4, [])


async def test_an_answer_is_never_labelled_as_thought(fleet):
    _, b, corral = await cut_fleet(fleet, after=9)

    async def mislabel(request):
        if b"_debug_render_only" in await request.read():
            return None
        response = await open_stream(request)
        await response.write(b'{"message": {"thinking": " the rest"}, "done": false}\n')
        return response

    b.answer_with(mislabel, "/api/chat")
    answer = (await corral.chat(model="think-open")).answer
    assert ("for thought" in answer.error, answer.thought) == (True, THOUGHT)


@pytest.mark.parametrize("after", [3, 9], ids=["in thought", "in text"])
async def test_real_clients_assemble_one_message(anthropic, fleet, after):
    _, _, corral = await cut_fleet(fleet, after=after)
    question = [{"role": "user", "content": CALL_A_TOOL}]
    async with (
        anthropic.AsyncAnthropic(base_url=corral.url, api_key="-") as claude,
        claude.messages.stream(
            model="think-open", messages=question, max_tokens=99, tools=tools_for("/v1/messages")
        ) as stream,
    ):
        *thoughts, text, call = (message := await stream.get_final_message()).content
    assert (thoughts[-1].thinking, text.text) == (THOUGHT, answer_to(CALL_A_TOOL))
    assert (call.input, message.stop_reason) == ({"city": "Oslo"}, "tool_use")

    _, _, corral = await cut_fleet(fleet, after=after)
    async with (
        openai.AsyncOpenAI(base_url=f"{corral.url}/v1", api_key="-") as v1,
        v1.responses.stream(
            model="think-open", input=question, tools=tools_for("/v1/responses")
        ) as stream,
    ):
        response = await stream.get_final_response()
    assert (response.output_text, response.output[-1].name) == (answer_to(CALL_A_TOOL), "weather")
    assert await corral.metric("corral_continuations_total") == 1


@pytest.mark.parametrize("b_spec", [{"weights": "other"}, {"version": "0.9.0"}])
async def test_neither_other_weights_nor_an_old_server_continue_an_answer(fleet, b_spec):
    a, b, corral = await cut_fleet(
        fleet, "stall", settings={"queue": {"outage_grace": 0}}, **b_spec
    )
    async with corral.stream() as response:
        await a.kill()
        assert "no backend could continue it;" in Answer(await response.read()).error
    assert not b.bodies("/api/generate")


@pytest.mark.parametrize("path", GENERATING)
@each_generation
async def test_a_model_that_falls_into_a_loop_is_not_continued(fleet, path):
    a, b, corral = await cut_fleet(fleet, "garbage")
    a.spec.tokens_per_second = 2000
    for _ in range(4):
        assert "kept repeating" in (await corral.chat("hi", path)).answer.error
    assert (b.log, await corral.states()) == ([], {"a": "up", "b": "up"})


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("how", ["cut", "crash", "end"])
async def test_with_resume_off_a_cut_stream_ends_with_an_error_in_its_dialect(fleet, path, how):
    _, _, corral = await cut_fleet(fleet, how, settings={"retries": {"resume": False}})
    answer = (await corral.chat("hi", path)).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi", 4), False)
    assert "backend a" in answer.error
    assert await corral.metric("corral_requests_total", outcome="error") == 1


async def test_every_client_library_raises_on_that_error(anthropic, fleet):
    _, _, corral = await cut_fleet(fleet, settings={"retries": {"resume": False}})
    asked = {"model": "m", "stream": True}
    async with (
        ollama.AsyncClient(corral.url) as native,
        openai.AsyncOpenAI(base_url=f"{corral.url}/v1", api_key="-") as v1,
        anthropic.AsyncAnthropic(base_url=corral.url, api_key="-") as claude,
    ):
        corral.core.spawn(corral.core.pauses.drain(corral.core.pool.backends["b"], True))
        for error, stream in [
            (ollama.ResponseError, native.chat(messages=QUESTION, **asked)),
            (openai.APIError, v1.chat.completions.create(messages=QUESTION, **asked)),
            (openai.APIError, v1.responses.create(input="hi", **asked)),
            (anthropic.APIError, claude.messages.create(messages=QUESTION, max_tokens=99, **asked)),
        ]:
            with pytest.raises(error, match="broke the connection"):
                [part async for part in await stream]


async def test_a_deadline_also_ends_a_stream(fleet):
    _, _, corral = await cut_fleet(fleet, "stall")
    answer = (await corral.chat(headers={"X-Corral-Timeout": "500ms"})).answer
    assert "X-Corral-Timeout" in answer.error
