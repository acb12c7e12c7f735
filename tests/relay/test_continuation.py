"""Failures in mid-stream."""

import anthropic
import ollama
import openai
import pytest

from simulator.answers import CONTINUABLE, GENERATING, Answer
from simulator.inference import Sabotage
from simulator.language import answer_to
from tests.support.fleet import line, open_stream

QUESTION = [{"role": "user", "content": "hi"}]


async def cut_fleet(fleet, how="cut", after=4, settings=None, **b_spec):
    a, b = await fleet.backend(), await fleet.backend(**b_spec)
    a.inference.sabotage = Sabotage(how, after, times=99)
    return a, b, await fleet.corral(a, b.entry(tier=1), **settings or {})


def say(backend, *frames):
    async def speak(request):
        await (response := await open_stream(request)).write(b"".join(frames))
        return response

    backend.answer_with(speak, "/api/chat")


@pytest.mark.parametrize("path", CONTINUABLE)
@pytest.mark.parametrize("how", ["cut", "crash", "end", "stall"])
async def test_a_cut_stream_goes_on_elsewhere_as_if_nothing_had_happened(fleet, path, how):
    _, _, corral = await cut_fleet(fleet, how, settings={"timeouts": {"stall": "400ms"}})
    usage = {"stream_options": {"include_usage": True}}
    answer = (await corral.chat("hi", path, **usage)).answer
    uncut = (await corral.chat("hi", path, {"X-Corral-Backend": "b"}, **usage)).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi"), True)
    assert [set(frame) for frame in answer.frames] == [set(frame) for frame in uncut.frames]
    assert len({frame.get("id") for frame in answer.frames}) == 1
    for total in ("usage", "eval_count", "prompt_eval_count"):
        assert answer.frames[-1].get(total) == uncut.frames[-1].get(total)
    assert await corral.metric("corral_failed_attempts_total", backend="a") == 1


@pytest.mark.parametrize("path", CONTINUABLE)
@pytest.mark.parametrize("limit", [4, 7])
async def test_the_token_limit_covers_both_legs(fleet, path, limit):
    _, _, corral = await cut_fleet(fleet)
    answer = (await corral.chat("hi", path, limit=limit)).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi", limit), True)
    assert "length" in str(answer.frames[-1])


async def test_sampling_options_carry_over(fleet):
    _, b, corral = await cut_fleet(fleet)
    await corral.chat(path="/v1/chat/completions", limit=9, stop="END", seed=3)
    (raw,) = b.bodies("/api/generate")
    assert raw["options"] == {
        "temperature": 1,
        "top_p": 1,
        "seed": 3,
        "stop": ["END"],
        "num_predict": 5,
    }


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


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "with tools"),
        ({"format": "json"}, "with format"),
        ({"think": True}, "with think"),
        ({"messages": [{"role": "user", "content": "hi", "images": ["AA=="]}]}, "with images"),
    ],
)
async def test_what_cannot_safely_continue_ends_with_an_error(fleet, fields, cause):
    _, b, corral = await cut_fleet(fleet)
    answer = (await corral.chat(**fields)).answer
    assert cause in answer.error
    assert (answer.text, b.log) == (answer_to("hi", 4), [])


@pytest.mark.parametrize("b_spec", [{"weights": "other"}, {"version": "0.9.0"}])
async def test_neither_other_weights_nor_an_old_server_continue_an_answer(fleet, b_spec):
    a, b, corral = await cut_fleet(fleet, "stall", **b_spec)
    async with corral.stream() as response:
        await a.kill()
        assert "no backend could continue" in Answer(await response.read()).error
    assert not b.bodies("/api/generate")


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([line("0")] * 31, "kept repeating"),
        ([b'{"message": {"content": "", "thinking": "hm"}, "done": false}\n'], "thinking"),
    ],
)
async def test_the_repeat_guard_and_thoughts_are_not_continued(fleet, frames, cause):
    a, b, corral = await cut_fleet(fleet)
    say(a, *frames)
    for _ in range(4):
        assert cause in (await corral.chat()).answer.error
    assert (b.log, await corral.states()) == ([], {"a": "up", "b": "up"})


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("how", ["cut", "crash", "end"])
async def test_with_resume_off_a_cut_stream_ends_with_an_error_in_its_dialect(fleet, path, how):
    _, _, corral = await cut_fleet(fleet, how, settings={"retries": {"resume": False}})
    answer = (await corral.chat("hi", path)).answer
    assert (answer.text, answer.is_complete) == (answer_to("hi", 4), False)
    assert "backend a" in answer.error
    assert await corral.metric("corral_requests_total", outcome="error") == 1


async def test_every_client_library_raises_on_that_error(fleet):
    _, _, corral = await cut_fleet(fleet, settings={"retries": {"resume": False}})
    asked = {"model": "m", "stream": True}
    async with (
        ollama.AsyncClient(corral.url) as native,
        openai.AsyncOpenAI(base_url=f"{corral.url}/v1", api_key="-") as v1,
        anthropic.AsyncAnthropic(base_url=corral.url, api_key="-") as claude,
    ):
        corral.core.pool.backends["b"].is_draining = True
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
