"""Drain, reload and discovery."""

import asyncio
import json
import socket
from functools import partial
from pathlib import Path

import pytest

from app.fleet import membership
from app.scheduling.health.blame import Timings
from app.settings import load_settings
from tests.support.waiting import eventually


def write(*backends, **more):
    entries = [each.entry(slots=2) for each in backends]
    Path("corral.yaml").write_text(
        json.dumps({"listen": "127.0.0.1:0", "backends": entries} | more)
    )


@pytest.fixture
def from_file(fleet):
    return partial(fleet.corral, load=lambda: load_settings(Path("corral.yaml")))


async def test_a_drained_backend_finishes_its_work_and_gets_no_more(fleet):
    a, b = await fleet.pair(slots=9)
    corral = await fleet.corral(a.entry(name="rack/a 1"), b.entry(tier=1))
    gate, running = a.hold(), asyncio.create_task(corral.chat())
    await eventually(lambda: a.log)
    assert (await corral.post("/corral/backends/rack%2Fa%201/drain")).json["in_flight"] == 1
    gate.set()
    assert (await running).answer.is_complete
    assert {reply.backend for reply in await corral.chats(4)} == {"b"}
    await corral.post("/corral/backends/rack%2Fa%201/undrain")
    assert (await corral.chat()).backend == "rack/a 1"
    assert (await corral.post("/corral/backends/nobody/drain")).status == 404


async def test_reloads_that_add_remove_and_replace_backends_under_load_lose_nothing(
    fleet, from_file
):
    a, b, c = [await fleet.backend(slots=2, tokens_per_second=500) for _ in range(3)]
    write(a)
    corral, replies, is_done = await from_file(), [], False

    async def keep_asking():
        while not is_done:
            replies.append(await corral.chat())

    clients = asyncio.gather(*(keep_asking() for _ in range(12)))
    for members in ([a, b], [c], [a], [b, c]):
        write(*members)
        assert (await corral.post("/corral/reload")).status == 200
        served = members[-1].served
        await eventually(lambda last=members[-1], served=served: last.served > served + 4)
    is_done = True
    await clients
    assert all(reply.answer.is_complete for reply in replies)
    assert await corral.states() == {"b": "up", "c": "up"}


async def test_a_reload_keeps_what_was_learned_and_a_bad_file_changes_nothing(fleet, from_file):
    write(a := await fleet.backend(tokens_per_second=500))
    corral = await from_file()
    await corral.chats(2)
    await corral.post("/corral/backends/a/drain")
    await corral.get("/api/ps")
    before = (await corral.status())["backends"]

    write(a, routing={"strategy": "fastest"}, listen="127.0.0.1:1")
    assert (await corral.post("/corral/reload")).json["needs_restart"] == ["listen"]
    write(a, routeing={})
    refused = await corral.post("/corral/reload")
    assert (refused.status, "did you mean routing" in refused.json["error"]) == (400, True)
    status = await corral.status()
    assert (status["strategy"], status["backends"]) == ("fastest", before)


async def test_discovery_follows_dns_and_keeps_the_last_answer(fleet, monkeypatch):
    a = await fleet.backend()
    b, answer = await fleet.backend(host="127.0.0.2", port=a.spec.port), ["127.0.0.1"]

    async def resolve(host):
        if not answer:
            raise socket.gaierror
        return list(answer)

    monkeypatch.setattr(membership, "resolve", resolve)
    corral = await fleet.corral({"name": "pod", "url": f"pods:{a.spec.port}", "discover": True})
    answer.append("127.0.0.2")
    await eventually(lambda: corral.has_states(**{"pod@127.0.0.2": "up"}))
    del answer[0]
    await eventually(lambda: list(corral.core.pool.backends) == ["pod@127.0.0.2"])
    answer.clear()

    async def warnings():
        return (await corral.status())["warnings"]

    assert await eventually(warnings) == ["pods does not resolve"]
    assert (await corral.chat()).backend == "pod@127.0.0.2"
    assert b.log[0].headers["Host"] == f"pods:{a.spec.port}"


async def test_a_name_with_both_kinds_of_address_counts_once():
    assert await membership.resolve("localhost") == ["127.0.0.1"]


async def test_requests_on_a_removed_backend_still_move_if_it_freezes(fleet, from_file):
    a, b = await fleet.pair()
    health = {"interval": "50ms", "timeout": "500ms"}
    write(a, health=health)
    corral = await from_file(timings=Timings(frozen_after=0.3))
    a.hold()
    stuck = asyncio.create_task(corral.chat())
    await eventually(lambda: a.log)
    write(b, health=health)
    await corral.post("/corral/reload")
    a.freeze()
    assert (await stuck).backend == "b"
