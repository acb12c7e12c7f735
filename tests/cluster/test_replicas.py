"""Real Corral processes, and a real store."""

import asyncio
import shutil
import signal
from contextlib import suppress

import aiohttp
import pytest

from simulator.inference import Sabotage
from simulator.language import answer_to, embed
from simulator.processes import ROOT
from tests.support.processes import run_corral
from tests.support.valkey import is_one_of
from tests.support.waiting import eventually

ID = {"X-Corral-Conversation": "one"}


async def test_a_burst_never_exceeds_the_slots_and_starves_no_replica(fleet, replicas):
    a, b = await fleet.pair(slots=9, tokens_per_second=400)
    three = await replicas(3, a.entry(slots=2), b.entry(slots=1))
    bursts = [replica.chats(50, seat=seat) for seat, replica in enumerate(three)]
    assert all(
        reply.answer.is_complete for burst in await asyncio.gather(*bursts) for reply in burst
    )
    assert (a.most_in_flight, b.most_in_flight) == (2, 1)
    first_half = [body["seat"] for each in (a, b) for body in each.bodies()[: len(each.log) // 2]]
    assert min(map(first_half.count, range(3))) >= 12
    for replica in three:
        await eventually(replica.is_idle)


async def test_least_inflight_holds_across_replicas(fleet, replicas):
    a, b = await fleet.pair()
    three = await replicas(3, a.entry(slots=99), b.entry(slots=99))
    gates, calls = (a.hold(), b.hold()), asyncio.gather(*(replica.chat() for replica in three * 2))
    await eventually(lambda: len(a.log) + len(b.log) == 6)
    assert (len(a.log), len(b.log)) == (3, 3)
    for gate in gates:
        gate.set()
    await calls


async def test_replicas_learn_slots_together(fleet, replicas):
    a = await fleet.backend(slots=3, tokens_per_second=100)
    three = await replicas(3, a.entry())
    await asyncio.gather(*(replica.chats(20, stream=False) for replica in three))
    for replica in three:
        assert (await replica.status())["backends"][0]["models"][0]["slots"] == 3
    # A long answer gets none sent ahead, so only one replica's probe may pass the slots.
    a.most_in_flight, a.spec.tokens_per_second = 0, 10
    await asyncio.gather(*(replica.chats(1, stream=False) for replica in three))
    await asyncio.gather(*(replica.chats(3, stream=False) for replica in three))
    assert a.most_in_flight in (3, 4)


async def test_a_killed_replicas_slots_return_while_a_long_stream_keeps_its_own(fleet, replicas):
    a, b = await fleet.pair(slots=9, tokens_per_second=10, answer_tokens=10_000)
    doomed, patient, waiting = await replicas(3, a.entry(slots=1), b.entry(slots=1))
    async with patient.stream() as kept, doomed.stream() as lost:
        doomed.process.kill()
        replies = await asyncio.wait_for(waiting.chats(3, limit=1), 30)
        assert {reply.backend for reply in replies} == {lost.headers["X-Corral-Backend"]}
        assert await kept.content.readline()
    assert (a.most_in_flight, b.most_in_flight) == (1, 1)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_without_the_store_only_conversations_fail(fleet, replicas, valkey, fault):
    a = await fleet.backend(slots=9, tokens_per_second=400)
    two, replies, is_done = await replicas(2, a.entry(slots=2)), [], False
    await two[0].chat(headers=ID)

    async def keep_asking(replica):
        while not is_done:
            replies.append(await replica.chat())

    load = asyncio.gather(*map(keep_asking, two * 3))
    await eventually(lambda: len(replies) > 10)
    valkey.kill() if fault == "killed" else valkey.process.signal(signal.SIGSTOP)
    for replica in two:

        async def knows(replica=replica):
            return (await replica.status())["cluster"]["state"] == "down"

        await eventually(knows)
        assert await replica.metric("corral_cluster_up") == 0
        assert (await replica.chat(headers=ID)).status == 503
    answered = len(replies)
    await eventually(lambda: len(replies) > answered + 10)

    valkey.start() if fault == "killed" else valkey.process.signal(signal.SIGCONT)
    for replica in two:
        await eventually(lambda replica=replica: is_one_of(replica, 2))
    is_done = True
    await load
    assert all(reply.answer.is_complete for reply in replies)
    for replica in two:
        await eventually(replica.is_idle)
    a.most_in_flight = 0
    await asyncio.gather(*(replica.chats(8) for replica in two))
    assert a.most_in_flight == 2, "sharing has resumed, with no slot lost"
    await two[0].chat(headers=ID)
    assert len(a.bodies()[-1]["messages"]) == 3


async def test_a_conversation_keeps_its_history_and_its_backend_across_replicas(fleet, replicas):
    backends = [await fleet.backend(slots=9) for _ in range(3)]
    two = await replicas(2, *(each.entry(slots=1) for each in backends))
    await two[0].chat("something else first")
    (home,) = {(await replica.chat(headers=ID)).backend for replica in two * 3}
    assert [len(body["messages"]) for body in backends["abc".index(home)].bodies()][-6:] == [
        *range(1, 12, 2)
    ]
    replies = await asyncio.gather(*(replica.chat(headers=ID) for replica in two * 5))
    assert all(reply.answer.is_complete for reply in replies)
    assert (await two[1].get("/corral/conversations/one")).json["turns"] == 16


async def test_drain_flags_and_client_limits_are_shared(fleet, replicas):
    a, b = await fleet.pair()
    limits = {"max_concurrent": 1, "requests_per_minute": 3, "admin": True}
    clients = [{"name": "x", "networks": ["127.0.0.1"]} | limits]
    one, other = await replicas(2, a.entry(), b.entry(), clients=clients)

    async def all_know():
        return (await other.status())["backends"][0]["draining"]

    await one.post("/corral/backends/a/drain")
    await eventually(all_know)
    gate, running = b.hold(), asyncio.create_task(other.chat())
    await eventually(lambda: b.log)
    assert "max_concurrent" in (await one.chat()).json["error"]
    gate.set()
    await running
    assert [(await other.chat()).backend, (await other.chat()).backend] == ["b", "b"]

    async def is_rate_limited():
        return "requests_per_minute" in (await one.chat()).json["error"]

    await eventually(is_rate_limited)


async def test_a_request_that_the_clients_limit_refuses_costs_its_user_nothing(fleet, replicas):
    a, limits = await fleet.backend(), {"max_concurrent": 1, "per_user": {"requests_per_minute": 2}}
    client = {"name": "webui", "networks": ["127.0.0.1"], "user_header": "X-User"}
    (one,) = await replicas(1, a.entry(), clients=[client | limits])
    ada, bob = ({"X-User": name} for name in ("ada", "bob"))
    gate, running = a.hold(), asyncio.create_task(one.chat(headers=bob))
    await eventually(lambda: a.log)
    assert [(await one.chat(headers=ada)).status for _ in range(2)] == [429, 429]
    gate.set()
    await running
    assert [(await one.chat(headers=ada)).status for _ in range(3)] == [200, 200, 429]


async def test_hang_ups_leak_no_slot(fleet, replicas):
    a = await fleet.backend(slots=9, tokens_per_second=300)
    two = await replicas(2, a.entry(slots=2))

    async def impatient(replica, seconds):
        with suppress(TimeoutError, aiohttp.ClientError):
            await asyncio.wait_for(
                replica.chat(headers=ID if seconds * 1000 % 2 else None), seconds
            )

    await asyncio.gather(*(impatient(two[n % 3 % 2], n / 1000) for n in range(200)))
    for replica in two:
        await eventually(replica.is_idle)
        assert (await replica.chat(headers=ID)).answer.is_complete


async def test_a_command_copies_a_sqlite_store_into_the_cluster(fleet, valkey):
    shutil.copy(ROOT / "tests" / "fixtures" / "conversations-format-1.db", "store.db")
    variables = {"CORRAL_CLUSTER__URL": valkey.url, "CORRAL_CONVERSATIONS__PATH": "store.db"}
    assert "Copied 1." in (await run_corral("conversations", "copy", **variables)).stdout
    settings = {"cluster": {"url": valkey.url}, "conversations": {"max_age": "36500d"}}
    corral = await fleet.corral(await fleet.backend(), **settings)
    assert len((await corral.get("/corral/conversations/one")).json["messages"]) == 5


async def test_one_request_after_another_never_meets_a_concurrency_limit(fleet, replicas):
    clients = [{"name": "x", "networks": ["127.0.0.1"], "max_concurrent": 1}]
    two = await replicas(2, (await fleet.backend()).entry(), clients=clients)
    options = {"use_mmap": False, "num_gpu": 1}
    assert {(await replica.chat(options=options)).status for replica in two * 40} == {200}


async def test_low_work_on_one_replica_gives_way_to_a_chat_on_another(fleet, replicas):
    a = await fleet.backend()
    first, second = await replicas(2, a.entry(slots=1))
    a.inference.sabotage = Sabotage("stall", after_tokens=4)
    low = asyncio.ensure_future(first.chat("bulk", headers={"X-Corral-Priority": "low"}))
    await eventually(lambda: a.in_flight)
    assert (await second.chat()).answer.is_complete
    assert (await low).answer.text == answer_to("bulk")
    assert await first.metric("corral_preemptions_total") == 1


async def test_split_calls_on_two_replicas_keep_to_the_hard_caps(fleet, replicas):
    a, b = await fleet.pair("embed", prompt_tokens_per_second=3000)
    two = await replicas(2, a.entry(slots=1), b.entry(slots=1))
    texts = [f"text number {n}" for n in range(100)]
    replies = await asyncio.gather(
        *(each.post("/api/embed", {"model": "embed", "input": texts}) for each in two)
    )
    assert [reply.json["embeddings"] for reply in replies] == [[*map(embed, texts)]] * 2
    assert (a.most_in_flight, b.most_in_flight) == (1, 1)


async def test_a_copy_on_one_replica_gives_way_to_a_request_on_another(fleet, replicas):
    a, b = await fleet.pair()
    first, second = await replicas(2, a.entry(slots=1), b.entry(slots=1))
    await first.post("/api/generate", {"model": "m"}, {"X-Corral-Backend": "a"})
    await first.chat(headers={"X-Corral-Backend": "b"})
    gate, b.inference.sabotage = a.hold(), Sabotage("stall", after_tokens=0)
    slow = asyncio.ensure_future(first.chat(stream=False))
    await eventually(lambda: b.in_flight)
    assert (await second.chat(headers={"X-Corral-Backend": "b"})).answer.is_complete
    gate.set()
    assert ((await slow).backend, await first.metric("corral_hedges_total", outcome="lost")) == (
        "a",
        1,
    )
