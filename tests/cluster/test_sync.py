"""What replicas exchange through a real store, a step at a time."""

import msgspec
import pytest
from redis.asyncio import Redis

from app.cluster.messages import Claim, ReplicaState
from app.cluster.sync import GRANTED, ClusterSync
from app.runtime.services import running
from tests.support.waiting import eventually


@pytest.fixture
async def redis(valkey):
    async with Redis.from_url(valkey.url) as client:
        yield client


@pytest.fixture
async def two(valkey):
    yield (syncs := [ClusterSync(valkey.url) for _ in range(2)])
    for sync in syncs:
        await sync.stop()


async def exchange(*syncs):
    for sync in syncs:
        assert not await sync.check()


async def test_drains_are_restored_though_a_new_replica_finds_the_empty_store_first(two, redis):
    old, new = two
    old.drains["a"] = True
    await exchange(old, old)
    await redis.flushall()
    await exchange(new, new, old, new)
    assert old.draining == new.draining == {"a"}
    new.drains["a"] = False
    await exchange(new, old, new)
    assert old.draining == new.draining == set()


async def test_a_drain_reaches_the_others_without_waiting_for_a_heartbeat(two, redis, monkeypatch):
    monkeypatch.setattr("app.cluster.sync.HEARTBEAT", 3600)
    one, other = two

    async def both_listen():
        return (await redis.pubsub_numsub("corral:news:1:0"))[0][1] == 2

    async with running(two):
        await eventually(both_listen)
        await eventually(lambda: one.clock_offset and other.clock_offset)
        for is_draining in (True, False):
            one.drains["a"] = is_draining
            one.notify()
            await eventually(lambda wanted=is_draining: ("a" in other.draining) == wanted, 5)


async def test_nothing_stays_held_when_the_stores_clock_goes_back(two, redis):
    one, other = two
    ahead, verdicts = (await redis.time())[0] + 3600, []
    one.others[other.replica] = ReplicaState(other.replica, {"freed": 1}, at=ahead)
    dead = ReplicaState("dead", {"lock": 1}, at=ahead)
    await redis.hset("corral:replicas", "dead", msgspec.json.encode(dead))
    await redis.lpush("corral:rate:client:x", ahead)
    one.claim(Claim("lock", 1), verdicts.append)
    one.claim(Claim("client:x", per_minute=1), verdicts.append)
    await exchange(other, one)
    assert (verdicts, one.held_elsewhere()) == ([GRANTED, GRANTED], {})
