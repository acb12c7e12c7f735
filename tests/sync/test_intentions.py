"""No older intention overrides a newer one, or reaches a machine that it was not meant for."""

import asyncio
import json
from random import Random

import pytest
from aiohttp import web

from tests.support.models import digests, empty, pause, sync
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual


async def refuse(_):
    return web.json_response({"error": "no"}, status=500)


async def missing(corral, backend, *changes):
    """Makes the changes while the backend is down, and leaves it down."""
    await backend.kill()
    await eventually(lambda: corral.has_states(**{backend.name: "down"}))
    for path, body in changes:
        assert succeeded(await corral.request("DELETE" if "delete" in path else "POST", path, body))


def succeeded(reply):
    return reply.status == 200 and b'"error"' not in reply.body


NEW_M = ("/api/create", {"model": "m", "from": "m", "system": "new"})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/copy", {"source": "m", "destination": "prod"}),
        ("/api/create", {"model": "prod", "from": "m"}),
        ("/api/create", {"model": "m", "from": "m", "system": "newer"}),
    ],
)
async def test_a_stale_copy_is_never_a_source(fleet, path, body):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b)
    await missing(corral, a, NEW_M)
    b.answer_with(refuse, "/api/push")
    await a.start()
    await eventually(lambda: b.bodies("/api/push"))
    b.intercept = None
    assert succeeded(await corral.post(path, body))
    assert body not in a.bodies(path)
    await asyncio.sleep(30)
    assert digests(a) == digests(b)


async def test_with_only_a_stale_copy_up_or_with_two_versions_a_copy_is_refused(fleet):
    a, b = await fleet.pair()
    corral, copy = await fleet.corral(a, b), {"source": "m", "destination": "prod"}
    await missing(corral, a, NEW_M)
    await b.kill()
    await a.start()
    await eventually(lambda: corral.has_states(a="up", b="down"))
    assert (await corral.post("/api/copy", copy)).status == 503
    a.library.add("m", "its owner's")
    await b.start()
    await asyncio.sleep(2)
    refused = await corral.post("/api/copy", copy)
    assert (refused.status, "corral sync m:latest --from" in refused.json["error"]) == (409, True)
    assert "prod:latest" not in digests(a) | digests(b)


@pytest.mark.parametrize("step", ["the push", "the temporary pull", "the pull"])
@pytest.mark.parametrize("had_it", [True, False])
async def test_a_delete_during_a_catch_up_stays_deleted(fleet, step, had_it):
    a, b = await fleet.backend(), await (fleet.backend() if had_it else empty(fleet))
    corral, a.library.registry["m:latest"] = await fleet.corral(a, b), "new"
    b.library.registry = a.library.registry
    await missing(corral, b, ("/api/pull", {"model": "m"}))
    if step == "the pull":
        a.answer_with(refuse, "/api/push")
    arrived, gate = pause(a, "/api/push") if step == "the push" else pause(b, "/api/pull")
    await b.start()
    await arrived.wait()
    assert succeeded(await corral.request("DELETE", "/api/delete", {"model": "m"}))
    gate.set()
    await asyncio.sleep(30)
    assert digests(a) == digests(b) == {}


@pytest.mark.parametrize("when", ["while it is down", "during the copy"])
async def test_someones_own_version_is_left_alone_and_reported(fleet, when):
    a, b = await fleet.pair()
    corral, (arrived, gate) = await fleet.corral(a, b), pause(b, "/api/pull")
    await missing(corral, b, NEW_M)
    await b.start()
    if when == "during the copy":
        await arrived.wait()
    b.library.add("m", "its owner's")
    own = digests(b)
    gate.set()
    await asyncio.sleep(30)
    (warning,) = (await corral.status())["warnings"]
    assert (digests(b), "different digests" in warning) == (own, True)


async def test_a_missed_change_reaches_only_the_machine_meant_whatever_it_is_called(fleet):
    a, ours, theirs = [await fleet.backend() for _ in range(3)]
    corral = await fleet.corral(a, ours.entry(name="n1"))
    await fleet.corral(theirs.entry(name="n1"))
    ours.name = "n1"
    await missing(corral, ours, ("/api/delete", {"model": "m"}))
    await corral.stop()
    await ours.start()
    await fleet.corral(a, ours.entry(name="renamed"))
    await asyncio.sleep(30)
    assert ([*digests(ours)], [*digests(theirs)]) == ([], ["m:latest"])


async def test_a_machine_that_rejoins_the_fleet_makes_no_delete_that_was_undone(fleet):
    a, b = await fleet.pair()
    corral, a.library.registry["m:latest"] = await fleet.corral(a, b), "new"
    await missing(corral, b, ("/api/delete", {"model": "m"}))
    await corral.stop()
    corral = await fleet.corral(a)
    assert succeeded(await corral.post("/api/pull", {"model": "m"}))
    await corral.stop()
    await b.start()
    await fleet.corral(a, b)
    await asyncio.sleep(30)
    assert "m:latest" in digests(b)


async def test_only_corrals_own_temporary_names_are_cleaned_up(fleet):
    left = f"127.0.0.1:4000/corral-sync-{'a' * 32}/model:latest"
    kept = ["hf.co/corral-sync-fans/model:latest", "ops/corral-sync-helper:latest"]
    corral = await fleet.corral(a := await fleet.backend(left, *kept))
    await asyncio.sleep(5)
    assert [*digests(a)] == await corral.model_names() == kept


@pytest.mark.parametrize("windows", ["the source", "the target"])
async def test_a_copy_with_windows_says_what_to_set_and_then_works(fleet, windows):
    a, b = await fleet.backend(), await empty(fleet)
    (a if windows == "the source" else b).spec.is_windows = True
    assert "set `sync.listen: 0.0.0.0:80`" in (await sync(await fleet.corral(a, b)))["error"]
    assert await sync(await fleet.corral(a, b, sync={"listen": "0.0.0.0:80"})) == {
        "status": "success"
    }
    assert digests(a) == digests(b)


async def test_a_missed_pull_that_gets_a_later_version_is_put_right(fleet):
    a, b = await fleet.pair()
    corral, a.library.registry["m:latest"] = await fleet.corral(a, b), "second"
    await missing(corral, b, ("/api/pull", {"model": "m"}))
    await a.kill()
    b.library.registry["m:latest"] = "third"
    await b.start()
    await eventually(lambda: b.bodies("/api/pull"))
    await a.start()
    await asyncio.sleep(30)
    assert digests(a) == digests(b)


@pytest.mark.parametrize("change", [("/api/delete", {"model": "m"}), NEW_M])
async def test_a_change_that_is_interrupted_half_way_is_finished(fleet, change):
    a, b, c = [await fleet.backend() for _ in range(3)]
    corral, (path, body), old = await fleet.corral(a, b, c, sync={"auto": True}), change, digests(a)
    await missing(corral, c)
    arrived, _ = pause(b, path)
    asking = asyncio.ensure_future(
        corral.request("DELETE" if "del" in path else "POST", path, body)
    )
    await arrived.wait()
    await asyncio.sleep(1)
    asking.cancel()
    b.intercept = None
    await c.start()
    await asyncio.sleep(30)
    assert digests(a) == digests(b) == digests(c) != old


async def test_a_missed_delete_that_is_under_way_ends_before_a_new_pull(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b)
    await missing(corral, b, ("/api/delete", {"model": "m"}))
    arrived, gate = pause(b, "/api/delete")
    await b.start()
    await arrived.wait()
    pulling = asyncio.ensure_future(corral.post("/api/pull", {"model": "m"}))
    await asyncio.sleep(2)
    assert not b.bodies("/api/pull")
    gate.set()
    assert (succeeded(await pulling), digests(b)) == (True, digests(a))


async def test_auto_does_not_spread_a_version_that_a_delete_spared(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b, sync={"auto": True})
    await missing(corral, b, ("/api/delete", {"model": "m"}))
    b.library.add("m", "its owner's")
    await b.start()
    await asyncio.sleep(30)
    assert (digests(a), [*digests(b)]) == ({}, ["m:latest"])
    assert "b has its own m:latest" in str((await corral.status())["warnings"])


async def test_sync_spreads_a_stale_copy_only_if_the_model_and_the_source_are_named(fleet):
    a, b = await fleet.pair()
    corral, old = await fleet.corral(a, b), digests(b)
    await missing(corral, b, NEW_M)
    a.answer_with(refuse, "/api/push")
    await b.start()
    await eventually(lambda: a.bodies("/api/push"))
    await sync(corral, **{"from": "b"})
    assert digests(a) != old
    await sync(corral, models=["m"], **{"from": "b"})
    a.intercept = None
    await asyncio.sleep(30)
    assert digests(a) == digests(b) == old


@pytest.mark.parametrize("work", ["catching up", "auto", "sync"])
async def test_a_paused_machine_is_not_the_source_if_another_can_be(fleet, work):
    a, b, c = await fleet.backend(), await fleet.backend(), await empty(fleet)
    await c.kill()
    corral = await fleet.corral(a, b, c, sync={"auto": work == "auto"})
    if work == "catching up":
        await missing(corral, c, NEW_M)
    assert (await corral.post("/corral/backends/a/pause")).status == 200
    await c.start()
    await asyncio.sleep(10)
    if work == "sync":
        await sync(corral)
    assert (digests(c), a.bodies("/api/push")) == (digests(b), [])


async def test_a_name_that_is_given_twice_is_copied_once(fleet):
    a, b = await fleet.backend(), await empty(fleet)
    corral = await fleet.corral(a, b)
    assert await sync(corral, models=["m", "M:latest"], to=["b", "b"]) == {"status": "success"}
    assert len(b.bodies("/api/pull")) == 1


async def test_choosing_a_version_spares_another_engines_build_that_is_down(fleet):
    a, b = await fleet.pair()
    b.library.add("m", "for MLX", details={"format": "safetensors"})
    corral, built = await fleet.corral(a, b), digests(b)
    await missing(corral, b)
    await sync(corral, **{"from": "a"})
    await b.start()
    await asyncio.sleep(10)
    assert digests(b) == built


async def test_a_source_that_is_refused_undoes_no_missed_change(fleet):
    (a, b), c = await fleet.pair(), await fleet.backend("other", weights="other")
    corral = await fleet.corral(a, b, c.entry(rename={"other": "m"}))
    await missing(corral, b, NEW_M)
    assert "error" in await sync(corral, models=["m"], **{"from": "c"})
    await b.start()
    await asyncio.sleep(10)
    assert digests(a) == digests(b)


async def test_a_change_is_not_given_up_because_another_corrals_listing_is_late(fleet):
    a, b = await fleet.pair()
    corral, _ = [await fleet.corral(a, b, health={"interval": "1h"}) for _ in range(2)]
    b.answer_with(refuse, "/api/create")
    a.answer_with(lambda _: asyncio.sleep(2), "/api/tags")
    await corral.post(*NEW_M)
    await asyncio.sleep(60)
    assert digests(a) == digests(b)


async def test_a_sync_that_is_given_up_does_not_hide_a_pull_under_way(fleet):
    a, b = await fleet.backend(), await fleet.backend(weights="old")
    corral, copying, pulling = await fleet.corral(a, b), asyncio.Event(), asyncio.Event()

    async def hold(request):
        if (await request.json())["model"] == "m":
            await pulling.wait()
        else:
            await copying.wait()

    b.answer_with(hold, "/api/pull")
    syncing = asyncio.ensure_future(sync(corral, **{"from": "a"}))
    await eventually(lambda: b.bodies("/api/pull"))
    pull = corral.post("/api/pull", {"model": "m"}, {"X-Corral-Backend": "b"})
    pull = asyncio.ensure_future(pull)
    await eventually(lambda: len(b.bodies("/api/pull")) == 2)
    copying.set()
    await asyncio.sleep(1)
    syncing.cancel()
    await asyncio.sleep(1)
    changes = {**corral.core.pool.backends["b"].changes}
    pulling.set()
    assert (succeeded(await pull), changes) == (True, {"m:latest": "under way"})


class Operator:
    """Changes models at random, and keeps its own account of what each backend should have."""

    NAMES = ("m:latest", "n:latest", "o:latest")

    def __init__(self, fleet, backends, random):
        self.fleet, self.backends, self.random = fleet, backends, random
        self.down, self.story = [], []
        self.wanted = digests(backends[0])
        self.own = {}
        """Versions that someone made on one backend, and that no later change may have replaced."""
        self.has_had_own = {}
        self.unsure = set()
        """Models whose last change failed half-way, or may have met someone's own version."""
        self.registry = {}
        for each in backends:
            each.library.registry = self.registry

    async def restart(self):
        if self.fleet.corrals:
            await self.corral.stop()
        self.corral = await self.fleet.corral(*self.backends, health={"interval": "2s"})

    async def toggle(self):
        backend = self.random.choice(self.backends)
        if backend in self.down:
            self.down.remove(backend)
            await backend.start()
        else:
            self.down.append(backend)
            await backend.kill()
        return backend.name

    async def make_own(self):
        backend, name = self.random.choice(self.backends), self.random.choice(self.NAMES)
        backend.library.add(name, f"own {self.random.random()}")
        self.own[backend, name] = digests(backend)[name]
        self.has_had_own.setdefault(name, set()).add(backend)
        self.unsure.add(name)
        return backend.name, name

    async def sync(self):
        for name in self.unsure:  # it may spread someone's own version to any backend
            self.has_had_own[name] = set(self.backends)
        await sync(self.corral)

    async def change(self):
        (name, source), word = self.random.sample(self.NAMES, 2), str(self.random.random())
        path, body = self.random.choice(
            [
                ("/api/pull", {"model": name}),
                ("/api/create", {"model": name, "system": word}),
                ("/api/copy", {"source": source, "destination": name}),
                ("/api/delete", {"model": name}),
            ]
        )
        self.registry[name] = word if path == "/api/pull" else self.registry.get(name, "")
        logs = [len(each.log) for each in self.backends]
        reply = await self.corral.request("DELETE" if "delete" in path else "POST", path, body)
        told = [
            each
            for each, length in zip(self.backends, logs, strict=True)
            if any(r.path == path and json.loads(r.body) == body for r in each.log[length:])
        ]
        if told:
            is_sure = succeeded(reply) and self.has_had_own.get(name, set()) <= set(told)
            is_sure &= path != "/api/copy" or source not in self.unsure
            if is_sure:
                self.unsure.discard(name)
                self.has_had_own.pop(name, None)
            else:
                self.unsure.add(name)
            self.own = {key: digest for key, digest in self.own.items() if key[1] != name}
            is_hedge = path == "/api/copy"
            self.wanted[name] = self.wanted.get(source) if is_hedge else digests(told[0]).get(name)
        return path, body, reply.status


@pytest.mark.parametrize("seed", range(12))
async def test_any_history_settles_on_the_operators_last_word(fleet, seed):
    random = Random(seed)
    backends = [await fleet.backend("m", "n", load_seconds=random.random()) for _ in range(3)]
    operator = Operator(fleet, backends, random)
    await operator.restart()
    actions = [operator.change] * 8 + [operator.toggle] * 6 + [operator.restart, operator.sync] * 2
    for action in random.choices(actions + [operator.make_own] * (seed % 2), k=40):
        operator.story.append((action.__name__, await action()))
        await asyncio.sleep(random.choice([0, 0.1, 0.6, 1.5, 3]))
    for backend in operator.down:
        await backend.start()
    await asyncio.sleep(90)

    story = "\n".join(map(str, operator.story))
    for backend in backends:
        assert set(digests(backend)) <= set(Operator.NAMES), story
        for name in set(Operator.NAMES) - operator.unsure:
            assert digests(backend).get(name) == operator.wanted.get(name), f"{name}\n{story}"
    for (backend, name), digest in operator.own.items():
        assert digests(backend).get(name) == digest, story
