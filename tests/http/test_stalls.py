"""What keeps one caller's work from holding up the others. `bench/` measures the pauses."""

import asyncio
import gc
import json
import threading
import time
import tracemalloc
from pathlib import Path

import msgspec
import pytest

from app.storage.sqlite import SqliteState
from app.storage.state import UsageKey
from bench.workloads.stalls import agent_request
from tests.support.access import add_key
from tests.support.waiting import eventually

ALIASES = {"coder": {"target": "m", "options": {"num_ctx": 10**6}, "keep_alive": "1h"}}


async def fill_usage(hours, users):
    store, now = SqliteState(Path("state.db")), int(time.time() // 3600)
    keys = (UsageKey(now - h, "c", f"u{u}", "m", "a") for h in range(hours) for u in range(users))
    await store.add_usage("", dict.fromkeys(keys, (1, 2, 3, 0)), {})
    await store.close()


async def test_a_revocation_does_not_wait_for_a_report(fleet, monkeypatch):
    await fill_usage(hours=30, users=1000)
    corral = await fleet.corral(await fleet.backend(), state={"path": "state.db"})
    key, reached, go_on = await add_key(corral), threading.Event(), threading.Event()

    def pause_in_its_thread(text):
        reached.set()
        assert go_on.wait(20)
        return text

    monkeypatch.setattr("app.features.usage.reports.intern", pause_in_its_thread)
    report = asyncio.ensure_future(corral.get("/corral/usage?by=user"))
    await eventually(reached.is_set)
    assert (await corral.request("DELETE", "/corral/keys/ada")).status == 200
    assert (await corral.chat(headers=key)).status == 401
    go_on.set()
    rows = (await report).json["usage"]
    assert [(row["user"], row["requests"]) for row in rows] == sorted(
        (f"u{number}", 30) for number in range(1000)
    )


async def test_a_report_past_its_limit_is_refused(fleet, monkeypatch):
    await fill_usage(hours=2, users=101)
    monkeypatch.setattr("app.features.usage.reports.MOST_ROWS", 100)
    corral = await fleet.corral(await fleet.backend(), state={"path": "state.db"})
    assert "over 100 rows" in (await corral.get("/corral/usage?by=user")).json["error"]
    assert (await corral.get("/corral/usage?by=model")).json["usage"][0]["requests"] == 202


async def test_quotas_are_added_up_off_the_event_loop(fleet, monkeypatch):
    corral, threads = await fleet.corral(await fleet.backend()), []
    await corral.chat(headers=await add_key(corral, tokens_per_day=100))

    def today():
        threads.append(threading.current_thread())
        return int(time.time() // 86400)

    monkeypatch.setattr("app.features.usage.reports.today", today)
    assert (await corral.get("/corral/quotas")).json["quotas"][0]["tokens"] > 12
    assert [each is threading.main_thread() for each in threads] == [False]


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions", "/v1/messages"])
async def test_a_body_is_decoded_once_whatever_reads_or_edits_it(fleet, monkeypatch, path):
    a, decoded = await fleet.backend(), []
    corral = await fleet.corral(
        a.entry(keep_loaded=["m"]), aliases=ALIASES, timeouts={"heartbeat": "1ms"}
    )
    await eventually(lambda: a.inference.machine.runners and corral.holds_nothing())

    def decode(text):
        decoded.append(len(text))
        return msgspec.json.decode(text)

    monkeypatch.setattr("app.protocol.bodies._decode", decode)
    body = json.dumps(agent_request(path, "coder")).encode()
    assert (await corral.post(path, body)).answer.is_complete
    assert 0.9 * len(body) < sum(decoded) < 1.1 * len(body)


async def test_a_queued_request_holds_little_more_than_its_text_with_a_heartbeat(fleet):
    a, body = await fleet.backend(), json.dumps(agent_request("/api/chat", "m")).encode()
    corral, gate = await fleet.corral(a.entry(slots=1), timeouts={"heartbeat": "50ms"}), a.hold()
    first = asyncio.ensure_future(corral.post("/api/chat", body))
    await eventually(lambda: a.log)
    tracemalloc.start()
    try:
        replies = [await corral.session.post(f"{corral.url}/api/chat", data=body) for _ in range(8)]
        await eventually(lambda: corral.core.scheduler.queued == 8)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    for each in replies:
        each.close()
    gate.set()
    await first
    assert held < 1.3 * 8 * len(body)
