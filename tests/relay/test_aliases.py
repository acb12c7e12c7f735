import asyncio

import pytest
from aiohttp import web

from simulator.answers import GENERATING
from simulator.language import CALL_A_TOOL
from tests.support.fleet import each_generation
from tests.support.waiting import eventually

ALIAS = {"target": "big", "labels": ["gpu"], "fallback": ["absent", "small"]}


@pytest.fixture
async def machines(fleet):
    return await fleet.backend("big"), await fleet.backend("big", "small")


async def test_an_alias_is_listed_shown_and_answered_by_its_target(fleet, machines):
    a, b = machines
    corral = await fleet.corral(a.entry(labels=["gpu"]), b, aliases={"Helper": ALIAS})
    assert "Helper:latest" in await corral.model_names()
    assert (await corral.post("/api/show", {"name": "helper"})).status == 200
    for reply in await corral.chats(4, model="helper:latest", unknown=[1]):
        assert (reply.backend, reply.headers.get("X-Corral-Degraded")) == ("a", None)
    assert (a.bodies()[0]["model"], a.bodies()[0]["unknown"]) == ("big", [1])


async def test_a_fallback_answers_when_the_target_is_down_and_says_so(fleet, machines):
    a, b = machines
    corral = await fleet.corral(a.entry(labels=["gpu"]), b, aliases={"helper": ALIAS})
    await a.kill()
    reply = await corral.chat(model="helper")
    assert reply.headers["X-Corral-Degraded"] == "fallback=small"
    assert reply.answer.frames[-1]["model"] == "small"


@pytest.mark.parametrize("slots", [1, "auto"], ids=["queued", "sent ahead"])
@pytest.mark.parametrize("after", [None, "50ms"])
@pytest.mark.virtual
async def test_a_busy_target_gives_way_only_after_fallback_after(fleet, machines, after, slots):
    a, b = machines
    aliases = {"helper": ALIAS | {"fallback_after": after}}
    corral = await fleet.corral(a.entry(labels=["gpu"], slots=slots), b, aliases=aliases)
    gate, first = a.hold(), asyncio.create_task(corral.chat(model="helper"))
    await eventually(lambda: a.log)
    second = asyncio.create_task(corral.chat(model="helper"))
    await asyncio.wait([second], timeout=20 if after else 0.3)
    gate.set()
    assert ((await first).backend, (await second).backend) == ("a", "b" if after else "a")


@pytest.mark.virtual
async def test_a_target_that_gave_way_still_answers_if_the_fallback_fails(fleet):
    a, b = await fleet.backend("big"), await fleet.backend("small")
    alias = {"target": "big", "fallback": ["small"], "fallback_after": "50ms"}
    corral = await fleet.corral(a, b, aliases={"helper": alias})

    async def busy(_):
        return web.json_response({"error": "server busy, please try again."}, status=503)

    b.answer_with(busy)
    gate, replies = a.hold(), asyncio.create_task(corral.chats(2, model="helper"))
    await eventually(lambda: b.log and len(a.log) == 3)
    gate.set()
    assert [(reply.status, reply.backend) for reply in await replies] == [(200, "a")] * 2


async def test_no_other_model_is_ever_substituted(fleet):
    a, b = await fleet.backend("big"), await fleet.backend("small")
    corral = await fleet.corral(a, b, aliases={"helper": {"target": "big", "fallback": ["small"]}})
    await a.kill()
    reply = await corral.chat(model="big")
    assert (reply.status, b.log) == (503, [])
    assert "a is down" in reply.json["error"]


async def test_a_pattern_catches_names_that_no_backend_has_and_is_not_listed(fleet):
    a = await fleet.backend("coder", "claude-real")
    corral = await fleet.corral(a, aliases={"claude-*": "coder"})
    for name in ("Claude-Sonnet-4-5", "claude-real"):
        assert (await corral.chat(path="/v1/messages", model=name)).answer.is_complete
    assert [body["model"] for body in a.bodies("/v1/messages")] == ["coder", "claude-real"]
    assert await corral.model_names() == ["claude-real:latest", "coder:latest"]
    assert (await corral.chat(model="gpt")).status == 404


async def test_an_aliass_defaults_yield_to_the_requests_own(fleet):
    a = await fleet.backend()
    long = {"target": "m", "options": {"num_ctx": 32768, "stop": ["\n"]}, "keep_alive": "1h"}
    corral = await fleet.corral(a, aliases={"long": long})
    await corral.chat(model="long")
    await corral.chat(model="long", options={"num_ctx": 512}, keep_alive=5)
    assert [(body["options"], body["keep_alive"]) for body in a.bodies()] == [
        ({"num_ctx": 32768, "stop": ["\n"]}, 3600),
        ({"num_ctx": 512, "stop": ["\n"]}, 5),
    ]


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [True, False])
@each_generation
async def test_an_aliass_context_applies_in_every_dialect(fleet, path, stream):
    a = await fleet.backend("think")
    corral = await fleet.corral(
        a, aliases={"long": {"target": "think", "options": {"num_ctx": 32768}}}
    )
    tools = [{"type": "function", "name": "f", "function": {"name": "f"}}]
    direct, aliased = [
        (await corral.chat(CALL_A_TOOL, path, model=model, stream=stream, tools=tools)).answer
        for model in ("think", "long")
    ]
    assert (aliased.text, aliased.thought, aliased.is_complete) == (
        direct.text,
        direct.thought,
        True,
    )
    assert aliased.calls == direct.calls
    assert a.inference.machine.runners["think:latest"].context == 32768


async def test_a_default_that_the_dialect_can_spell_needs_no_translation(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a, aliases={"calm": {"target": "m", "options": {"temperature": 0}}})
    await corral.chat(path="/v1/responses", model="calm", unknown=1)
    assert {"temperature": 0, "unknown": 1}.items() <= a.bodies("/v1/responses")[0].items()


@each_generation
async def test_claude_codes_wish_for_thought_is_not_forced_on_a_model_without_it(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a, aliases={"claude-*": {"target": "m", "options": {"num_ctx": 9}}})
    wishes = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    reply = await corral.chat(
        path="/v1/messages?beta=true", model="claude-opus", max_tokens=9, **wishes
    )
    assert (reply.answer.is_complete, "think" in a.bodies()[-1]) == (True, False)
