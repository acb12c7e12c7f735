import asyncio

import pytest

from app.features.sync.keep_loaded import due_to_load
from tests.support.scheduling import Desk
from tests.support.waiting import eventually

CLIENTS = [{"name": "user", "key": "user"}, {"name": "boss", "key": "boss", "admin": True}]
UNLOAD = {"model": "m", "keep_alive": 0}


def loaded(backend):
    return sorted(backend.inference.machine.runners)


@pytest.mark.virtual
async def test_they_are_loaded_at_the_start_and_after_a_restart(fleet):
    a = await fleet.backend("m", "embed", "other")
    corral = await fleet.corral(a.entry(keep_loaded=["m", "embed"]))
    for _ in range(2):
        await eventually(lambda: loaded(a) == ["embed:latest", "m:latest"])
        await eventually(lambda: len(corral.core.pool.backends["a"].loaded) == 2)
        await a.kill()
        await a.start()


@pytest.mark.virtual
async def test_a_load_that_is_cut_is_soon_tried_again(fleet):
    a = await fleet.backend()

    async def cut_once(request):
        a.intercept = None
        request.transport.abort()

    a.answer_with(cut_once)
    await fleet.corral(a.entry(keep_loaded=["m"]))
    await eventually(lambda: len(a.log) > 1 and loaded(a))


async def test_only_an_admin_unloads_them_and_no_request_shortens_their_stay(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(keep_loaded=["m"]), clients=CLIENTS, aliases={"x": "m"})
    await eventually(lambda: loaded(a))
    user, boss = {"X-Api-Key": "user"}, {"X-Api-Key": "boss"}
    for model in ("m", "x"):
        assert (await corral.post("/api/generate", UNLOAD | {"model": model}, user)).status == 403
    await corral.chat(headers=user, keep_alive=0)
    assert (a.bodies()[-1]["keep_alive"], loaded(a)) == (-1, ["m:latest"])
    assert (await corral.post("/api/generate", UNLOAD, boss)).status == 200
    assert not loaded(a)


@pytest.mark.virtual
async def test_a_stop_during_the_load_holds(fleet):
    a = await fleet.backend()
    a.answer_with(lambda _: asyncio.sleep(2), "/api/generate")
    corral = await fleet.corral(a.entry(keep_loaded=["m"]))
    await eventually(lambda: a.bodies("/api/generate"))
    await asyncio.sleep(1)
    assert (await corral.post("/api/generate", UNLOAD)).status == 200
    await asyncio.sleep(10)
    assert [each["keep_alive"] for each in a.bodies("/api/generate")].count(-1) == 1


def test_they_wait_until_the_model_in_their_way_has_been_idle():
    desk = Desk(a={"keep_loaded": ["m"]})

    def due():
        return [runner.model for runner in due_to_load(desk.pool, desk.now, 0)]

    desk["a"].settings.__dict__["kept_keys"] = ["m"]  # the desk's models have no tag
    assert due() == ["m"]
    asked = desk.ask("n")
    assert due() == []
    desk.finish(asked)
    desk.loaded("a", "n")
    desk.wait(59)
    assert due() == []
    desk.wait(2)
    assert due() == ["m"]


async def test_only_the_backend_that_keeps_it_is_told_to(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a.entry(keep_loaded=["m"]), b)
    await eventually(lambda: loaded(a))
    assert {each.backend for each in await corral.chats(8, keep_alive="1m")} == {"a", "b"}
    assert [{body["keep_alive"] for body in each.bodies()} for each in (a, b)] == [{-1}, {"1m"}]
