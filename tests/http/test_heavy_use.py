"""Nothing that one client or one full pipe does may stop the others."""

import asyncio
import json
import os
import signal
import sys
from subprocess import PIPE

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from app.features.conversations.sqlite import SqliteStore
from app.features.conversations.store import Head, Turn
from app.protocol.bodies import JsonBody
from app.settings import Settings
from simulator.processes import ROOT, Process, free_port
from tests.support.disk import on_a_small_disk
from tests.support.waiting import eventually


async def serve(processes, fleet, backend, *before, **options):
    listen = f"127.0.0.1:{free_port()}"
    command = [*before, sys.executable, "-m", "app", "serve", backend.url, "--listen", listen]
    process = processes.own(Process(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **options))
    await asyncio.to_thread(process.wait_for, f"http://{listen}/readyz")
    return process, fleet.client(f"http://{listen}")


async def test_a_log_that_nobody_reads_drops_lines_and_stops_nothing(fleet, processes):
    process, corral = await serve(processes, fleet, await fleet.backend(), stderr=PIPE)

    async def has_dropped_lines():
        await asyncio.gather(*(corral.get("/" + "%01" * 200) for _ in range(500)))
        return await corral.metric("corral_log_lines_dropped_total")

    await eventually(has_dropped_lines, timeout=120)
    assert (await corral.chat()).answer.is_complete
    process.signal(signal.SIGTERM)
    assert await asyncio.to_thread(process.popen.wait, 30) == 0


async def test_clients_beyond_the_limit_on_open_files_get_503(fleet, processes):
    a = await fleet.backend(slots=300)
    limited = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh")
    process, corral = await serve(processes, fleet, a, *limited, stderr=PIPE)
    gate, asked = a.hold(), []
    for _ in range(15):
        asked.extend(asyncio.ensure_future(corral.chat()) for _ in range(20))
        await eventually(lambda: sum(not each.done() for each in asked) <= 64)
    gate.set()
    statuses = [reply.status for reply in await asyncio.gather(*asked)]
    assert (statuses.count(200), statuses.count(503)) == (64, 236)
    assert b"ulimit -n" in process.popen.stderr.readline()


async def test_waiting_requests_leave_room_for_replies(fleet):
    a = await fleet.backend("embed")
    corral, gate = (
        await fleet.corral(a.entry(slots=1), limits={"max_buffered": "10MB"}),
        asyncio.Event(),
    )
    vectors = json.dumps({"embeddings": [[0.5] * 200_000]})

    async def large_reply(_):
        await gate.wait()
        return web.json_response(text=vectors)

    a.answer_with(large_reply)
    body = {"model": "embed", "input": "x" * 100_000}
    asked = [asyncio.ensure_future(corral.post("/api/embed", body)) for _ in range(110)]
    await eventually(
        lambda: sum(each.done() for each in asked) + corral.core.scheduler.queued == 109
    )
    gate.set()
    assert [reply.status for reply in await asyncio.gather(*asked)].count(200) == len(a.log) > 20


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "model"]), inner)
    ),
    max_leaves=5,
)


@given(
    st.lists(
        st.tuples(st.sampled_from(["model", "MODEL", "messages", "tools", "é"]), VALUES), max_size=4
    )
)
def test_an_odd_body_is_read_and_rewritten_as_a_plain_one_is(pairs):
    members = ",".join(
        f' "{key}" : {json.dumps(value, ensure_ascii=False)}' for key, value in pairs
    )
    expected = {key.lower(): value for key, value in pairs if value is not None}
    plain, odd = (JsonBody.parse(f"{{{members}}}".encode() + tail) for tail in (b"", b" junk"))
    assert dict(plain.as_sent) == dict(odd.as_sent) == expected
    assert (dict(plain), plain.every("model")) == (dict(odd), odd.every("model"))
    for body in (plain, odd):
        (edited := body.overriding({"model": "m"})).release()
        assert dict(JsonBody.parse(edited.encode()).as_sent) == expected | {"model": "m"}


async def test_the_items_of_a_list_hold_no_more_than_the_limit_allows(fleet):
    a = await fleet.backend(slots=64)
    step = {"name": "s", "model": "m", "for_each": "range(64)", "prompt": "{{ input }}"}
    settings = {"pipelines": {"each": {"steps": [step]}}, "limits": {"max_buffered": "1MB"}}
    corral, held = await fleet.corral(a.entry(slots=64), **settings), []

    async def note(_):
        held.append(corral.core.buffers.used)

    a.answer_with(note)
    question = {"role": "user", "content": "hi", "images": ["A" * 100_000]}
    assert (await corral.chat(model="each", messages=[question])).answer.is_complete
    assert (len(held), 200_000 < max(held) < 1_000_000) == (64, True)


async def test_a_chat_takes_its_turn_among_the_items_of_a_list(fleet):
    a, gate = await fleet.backend(), asyncio.Event()
    steps = [
        {"name": "first", "model": "m"},
        {"name": "each", "model": "m", "for_each": "range(99)"},
    ]
    clients = [{"name": name, "key": name} for name in ("piper", "chatter")]
    corral = await fleet.corral(
        a.entry(slots=1), pipelines={"p": {"steps": steps}}, clients=clients
    )

    async def hold_the_items(_):
        if len(a.log) > 1:
            await gate.wait()

    a.answer_with(hold_the_items)
    asked = [asyncio.ensure_future(corral.chat(model="p", headers={"X-Api-Key": "piper"}))]
    await eventually(lambda: corral.core.scheduler.queued == 63)
    asked.append(asyncio.ensure_future(corral.chat("me", headers={"X-Api-Key": "chatter"})))
    await eventually(lambda: corral.core.scheduler.queued == 64)
    gate.set()
    await asyncio.gather(*asked)
    assert [body["messages"][0]["content"] for body in a.bodies()].index("me") <= 3


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in input %}{% for b in input %}{% endfor %}{% endfor %}",
        "{{ input | select('in', input | reverse | list) | list | length }}",
    ],
)
@pytest.mark.parametrize("place", ["prompt", "when"])
async def test_a_template_that_would_run_for_hours_ends_at_its_timeout(fleet, template, place):
    steps = [{"name": "s", "model": "m", "timeout": "300ms", place: template}]
    corral = await fleet.corral(await fleet.backend(), pipelines={"p": {"steps": steps}})
    slow = asyncio.ensure_future(corral.chat("a" * 300_000 + "b" * 300_000, model="p"))
    assert (await corral.chat()).answer.is_complete
    assert (await slow).status == 504


async def test_turns_on_one_conversation_wait_within_the_queues_limits(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a, queue={"max_requests": 2, "timeout": "1s"})
    gate, headers = a.hold(), {"X-Corral-Conversation": "c"}
    asked = [asyncio.ensure_future(corral.chat(headers=headers)) for _ in range(15)]
    await eventually(lambda: sum(each.done() for each in asked) >= 12)
    assert (await corral.status())["queued"] == 2
    await eventually(lambda: sum(each.done() for each in asked) == 14)
    gate.set()
    assert sorted(reply.status for reply in await asyncio.gather(*asked)) == [
        200,
        *[503] * 12,
        504,
        504,
    ]


async def test_a_backend_that_has_left_takes_its_series_with_it(fleet):
    a, b = await fleet.pair()
    listed = [a.entry(), b.entry()]
    corral = await fleet.corral(
        load=lambda: Settings.model_validate({"listen": "127.0.0.1:0", "backends": listed})
    )
    await corral.chats(4)
    listed.pop()
    await corral.post("/corral/reload")

    async def only_a_is_left():
        return {sample.labels.get("backend") for sample in await corral.samples()} == {None, "a"}

    await eventually(only_a_is_left)
    assert await corral.metric("corral_requests_total", backend="a")


async def test_a_backend_is_not_idle_during_a_pull(fleet):
    a = await fleet.backend()
    corral, gate = await fleet.corral(a), a.hold()
    pulling = asyncio.ensure_future(corral.post("/api/pull", {"model": "new"}))
    await eventually(lambda: a.log)
    assert (await corral.post("/corral/backends/a/drain")).json["in_flight"] == 1
    gate.set()
    await pulling
    assert await corral.is_idle()


async def test_a_full_disk_is_reported_and_conversations_can_still_be_deleted(
    fleet, processes, tmp_path
):
    small = on_a_small_disk(tmp_path / "data", "2m")
    _, corral = await serve(processes, fleet, await fleet.backend(), *small)

    async def turn(number):
        headers = {"X-Corral-Conversation": f"c{number}"}
        return (await corral.chat("x" * 50_000, headers=headers, stream=False)).status

    assert [await turn(number) for number in range(60)][-1] == 503
    assert "full" in (await corral.status())["warnings"][0]
    assert (await corral.request("DELETE", "/corral/conversations/c0")).status == 200
    assert (await corral.post("/corral/conversations/prune?older_than=1ms")).json["deleted"] > 10
    assert await turn(0) == 200

    async def has_recovered():
        return (await corral.status())["warnings"] == []

    await eventually(has_recovered)


async def test_many_corrals_may_create_one_store_at_once(tmp_path):
    for trial in range(10):
        stores = [SqliteStore(tmp_path / f"{trial}.db") for _ in range(4)]
        heads = [Head("", str(number), 1, 1, turns=1) for number in range(4)]
        turn = Turn("native", [])
        assert all(
            await asyncio.gather(*(s.append(h, [turn]) for s, h in zip(stores, heads, strict=True)))
        )
        await asyncio.gather(*(store.close() for store in stores))
