"""Copies between simulated backends."""

import asyncio

import aiohttp
import pytest

from simulator.processes import free_port
from tests.support.models import digests, empty, pause, sync
from tests.support.processes import run_corral
from tests.support.waiting import eventually


async def test_the_command_plans_and_copies_what_the_globs_allow(fleet):
    a, b, c = await fleet.backend("m", "big"), await empty(fleet), await empty(fleet)
    corral = await fleet.corral(a, b, c.entry(models=["m"]))
    status = await corral.status()
    assert [each["lacks"] for each in status["backends"]] == [
        [],
        ["m:latest", "big:latest"],
        ["m:latest"],
    ]
    assert "b has no models; run `corral sync --to b`" in status["warnings"]
    assert "corral sync --to b" in (await run_corral("check", a.url, b.url)).stdout.replace(
        b.url.removeprefix("http://"), "b"
    )

    planned = await run_corral("sync", "--dry-run", CORRAL_URL=corral.url)
    assert planned.stdout.splitlines()[-1] == "3 copies to make, of up to 300.0 MB."
    assert not b.log
    assert (await run_corral("sync", CORRAL_URL=corral.url)).returncode == 0
    assert (digests(b), digests(c)) == (digests(a), {"m:latest": digests(a)["m:latest"]})
    assert sorted(digests(a)) == ["big:latest", "m:latest"]
    assert (await corral.chat(model="big", headers={"X-Corral-Backend": "b"})).status == 200
    assert "nothing to copy" in (await run_corral("sync", CORRAL_URL=corral.url)).stdout


async def test_a_layer_that_the_target_has_is_not_sent(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b)
    await corral.post("/api/copy", {"source": "m", "destination": "n"}, {"X-Corral-Backend": "a"})
    assert await sync(corral) == {"status": "success"}
    assert digests(a) == digests(b)
    assert sum("/api/blobs/" in each.path for each in b.log) == 1, "it was only asked"


async def test_with_two_versions_it_asks_which_is_meant(fleet):
    a, b, c = await fleet.backend(), await fleet.backend(weights="other"), await empty(fleet)
    corral = await fleet.corral(a, b, c)
    assert "corral sync m:latest --from NAME" in (await sync(corral))["error"]
    assert not c.library.models
    meant = digests(b)
    assert await sync(corral, models=["m"], **{"from": "b"}) == {"status": "success"}
    assert digests(a) == digests(c) == meant


async def test_what_cannot_be_copied_says_why_and_stops_nothing_else(fleet):
    a, b = await fleet.backend(), await empty(fleet)
    a.library.add("apple", details={"format": "safetensors"})
    corral = await fleet.corral(a, b)
    assert "MLX's format, which cannot be copied" in (await sync(corral))["error"]
    assert [*digests(b)] == ["m:latest"]
    assert (await sync(corral, models=["typo"]))["error"] == "no backend has typo:latest"
    assert (await corral.post("/corral/sync", {"to": ["typo"]})).status == 404


async def test_a_backend_that_cannot_reach_corral_is_told_what_to_do(fleet):
    a, b = await fleet.backend(), await empty(fleet)
    unreachable = {"listen": "127.0.0.1:0", "url": f"127.0.0.1:{free_port()}"}
    corral = await fleet.corral(a, b, sync=unreachable)
    assert "cannot reach Corral; set sync.url" in (await sync(corral))["error"]
    assert ([*digests(a)], digests(b)) == (["m:latest"], {})


async def test_the_port_serves_only_its_secret_and_only_during_the_copy(fleet):
    a, b = await fleet.backend(), await empty(fleet)
    corral, (arrived, gate) = await fleet.corral(a, b), pause(b, "/api/pull")
    syncing = asyncio.ensure_future(sync(corral))
    await arrived.wait()
    address, secret, _ = b.bodies("/api/pull")[0]["model"].split("/")
    registry = fleet.client(f"http://{address}")
    for path in ("/api/tags", "/v2/", f"/v2/{secret[:-1]}x/model/manifests/latest"):
        assert (await registry.get(path)).status == 404
    assert (await registry.get(f"/v2/{secret}/model/manifests/latest")).status == 200
    assert await corral.model_names() == ["m:latest"]
    assert (await corral.status())["backends"][1]["receiving"]["from"] == "a"
    assert secret.encode() not in (await corral.get("/corral/status")).body
    gate.set()
    await syncing
    with pytest.raises(aiohttp.ClientError):
        await registry.get("/")


async def test_draining_waits_for_a_copy_and_a_drained_backend_still_gets_it(fleet):
    a, b = await fleet.backend(), await empty(fleet)
    corral, (arrived, gate) = await fleet.corral(a, b), pause(b, "/api/pull")
    syncing = asyncio.ensure_future(sync(corral))
    await arrived.wait()
    assert (await corral.post("/corral/backends/b/drain")).json["in_flight"] == 1
    gate.set()
    assert (await syncing, digests(b)) == ({"status": "success"}, digests(a))
    assert {reply.backend for reply in await corral.chats(4)} == {"a"}


async def test_a_hang_up_in_mid_copy_leaves_the_old_version_and_no_stray_name(fleet):
    a, b = await fleet.backend(), await fleet.backend(weights="old")
    corral, (arrived, _), old = await fleet.corral(a, b), pause(b, "/api/pull"), digests(b)
    syncing = asyncio.ensure_future(sync(corral, **{"from": "a"}))
    await arrived.wait()
    syncing.cancel()
    await eventually(lambda: [*digests(a)] == ["m:latest"] and corral.holds_nothing())
    assert digests(b) == old


async def test_with_auto_a_new_backend_fills_itself_once_among_replicas(fleet, replicas):
    a, b = await fleet.backend("m", "n"), await empty(fleet)
    await replicas(2, a.entry(), b.entry(), sync={"auto": True})
    await eventually(lambda: digests(a) == digests(b) and len(digests(b)) == 2)
    assert len(a.bodies("/api/push")) == 2


@pytest.fixture
async def away(fleet):
    """Backend b missed a change to `m`, the deletion of `gone`, and the pull of `new`."""
    a, b = await fleet.pair("m", "gone")
    corral = await fleet.corral(a, b)
    await b.kill()
    await eventually(lambda: corral.has_states(b="down"))
    for system in ("first", "second"):
        await corral.post("/api/create", {"model": "m", "from": "m", "system": system})
    await corral.request("DELETE", "/api/delete", {"model": "gone"})
    await corral.post("/api/pull", {"model": "new"})
    return corral, a, b


async def test_a_backend_that_was_away_is_avoided_until_it_has_caught_up(away):
    corral, a, b = away
    arrived, gate = pause(a, "/api/push")
    await b.start()
    await arrived.wait()
    assert await corral.model_names() == ["m:latest", "new:latest"]
    assert (await corral.chat(model="gone")).status == 404
    assert {reply.backend for reply in await corral.chats(6)} == {"a"}
    assert (await corral.status())["backends"][1]["stale"] == ["m:latest"]
    gate.set()
    await eventually(lambda: digests(a) == digests(b) and not corral.core.pool.missed)
    assert len(a.bodies("/api/push")) == 2, "only the net result is applied"
    assert {reply.backend for reply in await corral.chats(6)} == {"a", "b"}


async def test_only_the_version_that_was_deleted_is_deleted(away):
    corral, _, b = away
    b.library.add("gone", "made anew on that machine")
    await b.start()
    await eventually(lambda: not corral.core.pool.missed)
    assert "gone:latest" in await corral.model_names()


async def test_a_missed_pull_is_repeated_if_no_copy_gets_through(away):
    corral, a, b = away

    async def refuse(_):
        return aiohttp.web.json_response({"error": "no"}, status=500)

    a.answer_with(refuse, "/api/push")
    await b.start()
    await eventually(lambda: "new:latest" in digests(b))
    assert "could not catch up on m:latest" in str((await corral.status())["warnings"])
