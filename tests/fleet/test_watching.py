import asyncio

import pytest
from aiohttp import web

from simulator.processes import free_port
from tests.support.waiting import eventually


async def test_a_dead_backend_is_dropped_keeps_its_inventory_and_is_readmitted(fleet):
    a, b = await fleet.backend("only-a"), await fleet.backend()
    corral = await fleet.corral(a, b)
    await a.kill()
    await eventually(lambda: corral.has_states(a="down"))
    assert await corral.metric("corral_backend_up") == 1
    assert await corral.model_names() == ["m:latest"]
    assert (await corral.post("/api/show", {"model": "only-a"})).status == 503
    assert (await corral.post("/api/show", {"model": "nowhere"})).status == 404
    await a.start()
    await eventually(lambda: corral.has_states(a="up"))
    assert (await corral.chat(model="only-a")).backend == "a"


async def test_a_backend_frozen_from_the_start_holds_up_nothing(fleet):
    a, b = await fleet.pair()
    b.freeze()
    corral = await fleet.corral(a, b, settle=False, health={"timeout": "1h"})
    await eventually(lambda: corral.has_states(a="up"))
    assert await corral.model_names() == ["m:latest"]
    assert (await corral.chat()).backend == "a"


async def test_a_backend_that_has_just_frozen_holds_up_no_listing(fleet):
    a, b = await fleet.backend("m"), await fleet.backend("n")
    corral = await fleet.corral(a, b, health={"timeout": "1h"})
    b.freeze()
    assert await corral.model_names() == ["m:latest", "n:latest"]
    assert await corral.model_names("/api/ps") == []


async def test_show_moves_off_a_frozen_holder(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b, health={"interval": "1h", "timeout": "500ms"})
    a.freeze()
    assert (await corral.post("/api/show", {"model": "m"})).backend == "b"


async def test_show_does_not_say_404_while_a_backend_has_never_answered(fleet):
    unheard = {"name": "sleeper", "url": f"127.0.0.1:{free_port()}"}
    corral = await fleet.corral(await fleet.backend(), unheard)
    shown = await corral.post("/api/show", {"model": "unknown"})
    assert (shown.status, "sleeper" in shown.json["error"]) == (503, True)
    assert (await corral.chat(model="unknown")).status == 404


async def test_with_none_up_it_stays_up_and_says_what_to_do(fleet):
    corral = await fleet.corral(f"127.0.0.1:{free_port()}")
    assert [(await corral.get(path)).status for path in ("/", "/healthz")] == [200, 200]
    for reply in (await corral.chat(), await corral.get("/api/tags"), await corral.get("/readyz")):
        assert reply.status == 503
        assert "corral serve URL" in reply.json["error"]
        assert "OLLAMA_HOST=0.0.0.0" in reply.json["error"]


async def test_corral_knows_itself_as_a_backend(fleet):
    address = f"127.0.0.1:{free_port()}"
    corral = await fleet.corral(address, listen=address)
    assert "this Corral itself" in (await corral.status())["backends"][0]["reason"]


async def test_models_that_come_and_go_behind_its_back_are_noticed(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    a.library.add("new")
    del a.library.models["m:latest"]
    await eventually(lambda: list(corral.core.pool.holders) == ["new:latest"])


@pytest.mark.parametrize("path", ["/api/version", "/api/tags", "/api/ps"])
async def test_nonsense_never_stops_the_watch(fleet, path):
    a = await fleet.backend()
    corral = await fleet.corral(a, health={"interval": "5ms", "timeout": "5s"})
    nonsense = [
        b"",
        b"<html>",
        b"[]",
        b"null",
        b'{"models": 5, "version": 5}',
        b'"\xff',
        b"[" * 9999,
    ]
    nonsense += [b'{"models": [{"name": "x", "modified_at": "0001-01-01T00:00:00"}]}', b" " * 2**25]

    async def babble(_):
        return web.Response(body=nonsense.pop()) if nonsense else None

    a.answer_with(babble, path)
    await eventually(lambda: not nonsense)
    a.library.add("new")
    await eventually(lambda: corral.core.catalog.knows("new:latest"))
    await eventually(lambda: corral.core.pool.backends["a"].server.is_ollama)
    await eventually(lambda: corral.has_states(a="up"))


@pytest.mark.virtual
async def test_counting_slots_ends_when_the_machine_vanishes(fleet):
    corral = await fleet.corral(a := await fleet.backend(), health={"interval": 1, "timeout": 1})
    backend = corral.core.pool.backends["a"]
    a.freeze()
    corral.core.scheduler.estimates.on_slot_test(backend.runners["m:latest"])
    await asyncio.sleep(0.5)
    assert backend.in_flight == 2
    await asyncio.sleep(15)
    assert (backend.health.is_reachable, backend.in_flight) == (False, 0)
