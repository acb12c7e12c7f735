"""No odd value or moment destroys what is stored, and a backup restores it whole."""

import asyncio
import shutil
import signal
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from aiohttp import web
from redis.asyncio import Redis

from app.settings import Settings
from simulator.virtual.loop import running_loop
from tests.support.access import add_key
from tests.support.fleet import line
from tests.support.processes import run_corral
from tests.support.waiting import eventually

DAY = 86400
ID = {"X-Corral-Conversation": "one"}


async def totals(corral):
    rows = (await corral.get("/corral/usage?since=3000d")).json["usage"]
    return [(row["requests"], row["completion_tokens"]) for row in rows]


@pytest.mark.virtual
@pytest.mark.parametrize("field", ["eval_count", "prompt_eval_count", "eval_duration"])
@pytest.mark.parametrize("value", [2**63 - 1, 2**64, -1])
async def test_a_count_that_cannot_be_true_is_ignored(fleet, field, value):
    corral = await fleet.corral(a := await fleet.backend())
    counts = {"eval_count": 7, "prompt_eval_count": 1, field: value}

    async def boast(_):
        return web.Response(body=line("hi", True, **counts), content_type="application/json")

    a.answer_with(boast)
    await corral.chats(2, stream=False)
    a.intercept = None
    await corral.chat()
    assert await totals(corral) == [(3, 12 if field == "eval_count" else 26)]


@pytest.mark.virtual
@pytest.mark.parametrize("when", ["at the start", "while it runs"])
async def test_a_clock_two_years_ahead_deletes_nothing(fleet, when):
    a, loop, slow = await fleet.backend(), running_loop(), {"interval": "1h"}
    corral = await fleet.corral(a, health=slow)
    await corral.chat(headers=ID)
    for _ in range(2):
        if when == "at the start":
            await corral.stop()
        loop.date_offset += 730 * DAY
        corral = await fleet.corral(a, health=slow) if when == "at the start" else corral
        await corral.chat(headers={"X-Corral-Conversation": "meanwhile"})
        loop.hold_up(7200)
        await asyncio.sleep(1)
        loop.date_offset -= 730 * DAY
    assert await totals(corral) == [(3, 36)]
    assert (await corral.get("/corral/conversations/one")).json["turns"] == 1


@pytest.mark.virtual
async def test_after_a_real_gap_old_data_goes_once_the_clock_has_held_for_a_week(fleet):
    a, loop, slow = await fleet.backend(), running_loop(), {"interval": "1h"}
    await (first := await fleet.corral(a, health=slow)).chat(headers=ID)
    await first.stop()
    loop.date_offset += 730 * DAY
    corral = await fleet.corral(a, health=slow)
    await asyncio.sleep(1)
    loop.hold_up(7 * DAY + 3600)
    await asyncio.sleep(1)
    assert await totals(corral) == []
    assert (await corral.get("/corral/conversations/one")).status == 404


@pytest.mark.virtual
async def test_a_loop_that_swallows_its_cancellation_cannot_block_the_stop(fleet):
    corral, rounds = await fleet.corral(await fleet.backend()), []

    async def swallow_once():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        rounds.append("went on")
        await asyncio.Event().wait()

    corral.core.spawn(swallow_once())
    await asyncio.sleep(0)
    await asyncio.wait([stopping := asyncio.ensure_future(corral.stop())], timeout=5)
    assert (stopping.done(), rounds) == (True, ["went on"])


async def test_the_stores_client_loses_no_cancellation(valkey):
    from app.cluster.state import ClusterState

    store = ClusterState(valkey.url)

    async def keep_reading():
        for _ in range(50):
            await store.documents("keys")

    for passes in range(1, 60):
        task = asyncio.create_task(keep_reading())
        for _ in range(passes):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    await store.close()


async def test_a_replica_exits_when_it_is_stopped_just_after_some_work(fleet, replicas):
    for replica in await replicas(3, (await fleet.backend()).entry()):
        await replica.chat()
        await replica.status()
        replica.process.signal(signal.SIGTERM)
        assert await asyncio.to_thread(replica.process.popen.wait, 20) == 0


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("PING", ""),
        ("REPLICAOF 127.0.0.1 1", "read only"),
        ("ACL SETUSER default resetchannels", "channel"),
        ("ACL SETUSER default -publish", "can't run this command"),
        ("ACL SETUSER default -@scripting", "evalsha"),
    ],
)
async def test_check_names_what_the_store_forbids(fleet, valkey, command, cause):
    async with Redis.from_url(valkey.url) as redis:
        await redis.execute_command(*command.split())
    done = await run_corral("check", (await fleet.backend()).url, CORRAL_CLUSTER__URL=valkey.url)
    assert (done.returncode, cause in done.stderr) == (bool(cause), True), done.stderr


@pytest.mark.usefixtures("processes")
async def test_a_backup_taken_under_load_restores_keys_usage_and_conversations(fleet):
    a = await fleet.backend(slots=4)
    corral = await fleet.corral(a.entry(slots=4))
    key, numbers, finished = await add_key(corral), count(), []

    async def talk():
        while True:
            headers = key | {"X-Corral-Conversation": f"c{(number := next(numbers)) % 9}"}
            assert (await corral.chat(f"turn {number}", headers=headers)).answer.is_complete
            finished.append(f"turn {number}")
            await asyncio.sleep(0.01)

    talkers = asyncio.gather(*(talk() for _ in range(4)))
    await eventually(lambda: len(finished) > 30)
    before, [(requests_before, _)] = set(finished), await totals(corral)
    done = await run_corral("backup", "my backups/today")
    assert len(finished) > len(before), "the load went on"
    talkers.cancel()
    await asyncio.gather(talkers, return_exceptions=True)
    files = {each.name: each.stat().st_mode & 0o777 for each in Path("my backups/today").iterdir()}
    names = ("state.db", "state.db-has-keys", "conversations.db")
    assert (done.returncode, files) == (0, dict.fromkeys(names, 0o600))

    await corral.stop()
    shutil.rmtree(folder := Settings().state.file.parent)
    shutil.copytree("my backups/today", folder)
    restored, asked = await fleet.corral(a), set()
    [(requests, tokens)] = await totals(restored)
    assert (requests >= requests_before, abs(tokens - 12 * requests) <= 48) == (True, True)
    for number in range(9):
        messages = (await restored.get(f"/corral/conversations/c{number}", key)).json["messages"]
        assert {len(each["content"].split()) for each in messages[1::2]} == {12}
        asked |= {each["content"] for each in messages[::2]}
    assert before <= asked
    assert [(await restored.chat(headers=each)).status for each in (key, {})] == [200, 401]


async def test_a_backup_that_cannot_be_made_says_why_and_keeps_the_last_one(fleet):
    async def error(*arguments, **variables):
        done = await run_corral("backup", *arguments, **variables)
        assert done.returncode == 1
        return done.stderr

    assert "there is neither" in await error("backup")
    await add_key(corral := await fleet.corral(await fleet.backend()))
    await corral.stop()
    state = Settings().state.file
    assert (await run_corral("backup", "backup")).returncode == 0
    sound = Path("backup/state.db").read_bytes()
    for harmed in (sound[:4096] + b"\xff" * 4096 + sound[8192:], b""):
        state.write_bytes(harmed)
        assert str(state) in await error("backup")
    assert Path("backup/state.db").read_bytes() == sound
    assert "choose another folder" in await error(state.parent)
    assert "--rdb" in await error("backup", CORRAL_CLUSTER__URL="redis://127.0.0.1:1")
