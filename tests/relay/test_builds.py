"""One name, one behaviour: the same model file on Ollamas of different generations."""

import asyncio
from contextlib import contextmanager

import pytest
from aiohttp import web

from app.storage.sqlite import SqliteState
from app.storage.state import StateError
from simulator.inference import Sabotage
from simulator.language import answer_to
from simulator.other_servers import SimulatedLlamaCpp
from simulator.spec import MIDDLE, NEW, OLD
from simulator.wire import Refusal, cut, wrapped_refusal
from tests.support.processes import run_corral
from tests.support.waiting import eventually

TEXT = "Café in Zürich"
virtual = pytest.mark.virtual


async def mixed(fleet, *models, **spec):
    return [await fleet.backend(*models, version=each, **spec) for each in (OLD, MIDDLE)]


async def vectors(corral, count=1, headers=None):
    reply = await corral.post("/api/embed", {"model": "embed", "input": [TEXT] * count}, headers)
    return {tuple(each) for each in reply.json["embeddings"]} if reply.status == 200 else reply


async def warnings(corral):
    return " ".join((await corral.status())["warnings"])


@virtual
async def test_one_build_gives_all_vectors_and_status_says_so(fleet):
    corral = await fleet.corral(*await mixed(fleet, "embed", prompt_tokens_per_second=100))
    assert "vectors differ" in await warnings(corral)
    given = await asyncio.gather(*(vectors(corral, count) for count in [1, 64] * 5))
    assert len(set().union(*given)) == 1
    assert "Not used: b has" in await warnings(corral)
    assert await vectors(corral, headers={"X-Corral-Backend": "b"}) != given[0]


@virtual
async def test_the_build_is_kept_across_a_restart_and_its_loss_is_loud(fleet):
    a, b = await mixed(fleet, "embed")
    first = await vectors(corral := await fleet.corral(a, b))
    await corral.stop()
    corral = await fleet.corral(b, a, queue={"outage_grace": 0})
    assert await vectors(corral) == first

    await a.kill()
    refusal = await vectors(corral)
    assert (refusal.status, "a cannot be used now" in refusal.json["error"]) == (503, True)
    a.spec.version = MIDDLE
    await a.start()
    await eventually(lambda: corral.has_states(a="up"))
    for said in ((await vectors(corral)).json["error"], await warnings(corral)):
        assert "which no backend has any more" in said
        assert "corral pin embed:latest b" in said
    assert not b.served


async def test_the_command_moves_on_to_another_build_for_good(fleet):
    a, b = await mixed(fleet, "embed")
    first = await vectors(corral := await fleet.corral(a, b))
    done = await run_corral("pin", "embed", "b", "--url", corral.url)
    assert "now come from b" in done.stdout
    assert (await run_corral("pin", "other", "b", "--url", corral.url)).returncode == 1
    await corral.stop()
    assert await vectors(await fleet.corral(a, b)) not in (first, set())
    assert b.served == 1


@virtual
@pytest.mark.parametrize("is_deleted_first", [False, True])
async def test_a_pull_through_corral_moves_on_and_says_so(fleet, is_deleted_first):
    a, b = await fleet.pair("embed", signs=True)
    first = await vectors(corral := await fleet.corral(a, b))
    await corral.post("/api/pull", {"model": "embed"})
    assert (await vectors(corral), await warnings(corral)) == (first, "")
    a.library.registry["embed:latest"] = b.library.registry["embed:latest"] = "newer"
    if is_deleted_first:
        await corral.request("DELETE", "/api/delete", {"model": "embed"})
    await corral.post("/api/pull", {"model": "embed"})
    assert first.isdisjoint(second := await vectors(corral))
    assert "embed your documents again" in await warnings(corral)
    await corral.stop()
    assert await vectors(await fleet.corral(a, b)) == second


@virtual
async def test_a_stored_pin_of_format_1_is_read(fleet):
    a, b = await mixed(fleet, "embed")
    corral = await fleet.corral(a, b)
    build = b.library.models["embed:latest"]["digest"] + " on Ollama 0.30 to 0.39"
    await corral.proxy._state.put("pins", "embed:latest", f'{{"format":1,"builds":["{build}"]}}')
    assert (await corral.post("/api/embed", {"model": "embed", "input": "x"})).backend == "b"


@contextmanager
def pins_out_of_reach():
    def failing(method):
        async def call(store, kind, *others, **named):
            if kind == "pins":
                raise StateError("it is down")
            return await method(store, kind, *others, **named)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("documents", "put"):
            patch.setattr(SqliteState, name, failing(getattr(SqliteState, name)))
        yield


@virtual
async def test_a_build_chosen_while_the_store_is_down_does_not_replace_the_stored_one(fleet):
    a, b = await mixed(fleet, "embed")
    first = await vectors(corral := await fleet.corral(a))
    await corral.stop()
    with pins_out_of_reach():
        await vectors(corral := await fleet.corral(b))
    await asyncio.sleep(3)
    assert "corral pin embed:latest b" in await warnings(corral)
    await corral.stop()
    assert await vectors(await fleet.corral(b, a)) == first


@virtual
async def test_no_build_is_guessed_among_several_while_pins_cannot_be_read(fleet):
    a, b = await mixed(fleet, "embed")
    first = await vectors(corral := await fleet.corral(a))
    await corral.stop()
    with pins_out_of_reach():
        refusal = await vectors(corral := await fleet.corral(b, a))
    assert (refusal.status, "stored state" in refusal.json["error"]) == (503, True)
    assert await vectors(corral) == first


@virtual
async def test_a_stream_goes_on_and_a_hedge_runs_only_on_the_same_build(fleet):
    a, b = await mixed(fleet, tokens_per_second=200)
    corral = await fleet.corral(a.entry(weight=9), b, queue={"outage_grace": 0})
    await corral.chat(headers={"X-Corral-Backend": "b"})
    a.spec.tokens_per_second = 5
    assert (await corral.chat("in 100 words", stream=False)).backend == "a"
    async with corral.stream() as response:
        await response.content.readline()
        await a.kill()
        assert b"no backend could continue it" in await response.read()
    assert b.served == 1


@virtual
async def test_a_model_with_only_a_jinja_template_goes_to_the_newer_ollama(fleet):
    a, b = await mixed(fleet, "jinja", "m", tokens_per_second=50)
    corral = await fleet.corral(a, b)
    assert {each.answer.text for each in await corral.chats(1, model="jinja")} == {
        answer_to("number 0")
    }
    assert {each.backend for each in await corral.chats(6, model="jinja")} == {"b"}
    assert {each.backend for each in await corral.chats(6)} == {"a", "b"}
    assert "jinja:latest has only a Jinja template, which a's" in await warnings(corral)


@virtual
@pytest.mark.parametrize(("fields", "killed"), [({"format": {"type": "string"}}, 2), ({}, 3)])
async def test_a_format_that_kills_servers_kills_at_most_two(fleet, fields, killed):
    backends = [await fleet.backend(version=OLD) for _ in range(4)]
    corral = await fleet.corral(*backends)

    async def die(request):
        return cut(request)

    for each in backends:
        each.answer_with(die)
    await corral.chat(**fields)
    assert sum(bool(each.log) for each in backends) == killed


@virtual
@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("status", [400, 500])
async def test_a_wrapped_error_is_unwrapped_and_is_the_clients(fleet, path, status):
    backends = await fleet.pair(version=MIDDLE)
    corral = await fleet.corral(*backends)
    for each in backends:
        each.refusal = Refusal(status, str(wrapped_refusal("Jinja Exception: No user query.")))
    reply = await corral.chat(path=path)
    assert (reply.status, reply.answer.error) == (400, "Jinja Exception: No user query.")
    assert sum(len(each.log) for each in backends) == 1


@virtual
@pytest.mark.parametrize("extra", [{}, {"grammar": "root ::= 'a'"}, {"n": 2}])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
async def test_on_llama_cpp_a_cut_stream_goes_on_rightly_or_not_at_all(fleet, path, extra):
    a, b = [await fleet.other(SimulatedLlamaCpp, "m", version=NEW) for _ in "ab"]
    corral = await fleet.corral(a, b.entry(tier=1))
    whole = (await corral.chat(path=path)).answer.text
    a.inference.sabotage = Sabotage("cut", 3)
    answer = (await corral.chat(path=path, **extra)).answer
    assert f"`{next(iter(extra))}`" in answer.error if extra else answer.text == whole


@virtual
@pytest.mark.parametrize("kind", ["ollama", "llama.cpp", "behind a proxy"])
async def test_an_address_that_ends_in_v1_is_recognised(fleet, kind):
    a = await (fleet.other(SimulatedLlamaCpp, "m") if kind == "llama.cpp" else fleet.backend())

    async def strip_prefix(request):
        if not request.path.startswith("/v1/api/"):
            return web.Response(status=404)
        return await a.route(request.clone(rel_url=request.path.removeprefix("/v1")))

    if kind == "behind a proxy":
        a.intercept, a.log, kind = strip_prefix, None, "ollama"
    corral = await fleet.corral(f"{a.url}/v1")
    assert (await corral.status())["backends"][0]["kind"] == kind
    assert (await corral.chat(options={"num_ctx": 999})).answer.is_complete
    assert a.inference.machine.runners["m:latest"].context == (999 if kind == "ollama" else 4096)


@virtual
async def test_a_pin_is_written_back_to_a_store_that_has_lost_it(fleet):
    a, b = await mixed(fleet, "embed")
    first = await vectors(corral := await fleet.corral(a))
    await corral.proxy._state.delete("pins", "embed:latest")
    await asyncio.sleep(3)
    await corral.stop()
    assert await vectors(await fleet.corral(b, a)) == first


@virtual
@pytest.mark.parametrize("is_pinned", [True, False])
async def test_a_call_under_way_while_its_model_appears_gets_no_other_build(fleet, is_pinned):
    (a, b), spare = await mixed(fleet, "embed"), await fleet.backend("embed2")
    if is_pinned:
        await vectors(corral := await fleet.corral(a))
        await corral.stop()
    await b.kill()
    aliases = {"either": {"target": "embed", "fallback": ["embed2"]}}
    corral = await fleet.corral(b, spare, aliases=aliases)
    gate, spare.refusal = spare.hold(), Refusal(500, "something new")
    call = asyncio.create_task(corral.post("/api/embed", {"model": "either", "input": TEXT}))
    await eventually(lambda: spare.log)
    await b.start()
    await eventually(lambda: corral.has_states(b="up"))
    await asyncio.sleep(1)
    gate.set()
    assert ((await call).status, b.served) == (502, 0)
