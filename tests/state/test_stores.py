"""One suite for both stores of state."""

import asyncio
import json
import shutil
import sqlite3
import stat
from contextlib import closing

import pytest

from app.cluster.state import ClusterState
from app.storage.sqlite import SqliteState
from app.storage.state import Spender, StateError, UsageKey
from simulator.processes import ROOT

DAY = 20_000
HOUR = DAY * 24
FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(params=["sqlite", "cluster"])
def store_url(request):
    return request.getfixturevalue("valkey").url if request.param == "cluster" else None


@pytest.fixture
async def store(store_url, tmp_path):
    yield (store := ClusterState(store_url) if store_url else SqliteState(tmp_path / "state.db"))
    await store.close()


async def report(store, *by, since=0, client=None):
    totals = {}
    async for page in store.usage(since, by, client):
        for group, counts in page:
            totals[group] = [*map(sum, zip(totals.get(group, [0] * 4), counts, strict=True))]
    return totals


@pytest.mark.parametrize("name", ["plain", "'; DROP TABLE usage; --", '", "', "日本*", "a:b\n"])
async def test_names_are_only_data(store, name):
    assert await store.put("kind", name, "1")
    assert (await store.documents("kind"), await store.documents("other")) == ({name: "1"}, {})
    assert [await store.delete("kind", name), await store.delete("kind", name)] == [True, False]
    spender = Spender(DAY, name, name)
    await store.add_usage("1", {UsageKey(HOUR, *[name] * 4): [1, 2, 3, 0]}, {spender: 5})
    assert await report(store, "user", "backend", client=name) == {(name, name): [1, 2, 3, 0]}
    assert await store.spent(DAY) == {spender: 5}


async def test_only_one_of_two_new_documents_wins(store):
    won = await asyncio.gather(*(store.put("kind", "n", text, only_if_new=True) for text in "12"))
    assert sorted(won) == [False, True]
    assert await store.put("kind", "n", "3")
    assert await store.documents("kind") == {"n": "3"}


async def test_usage_adds_up_by_any_dimension_and_is_pruned_by_age(store):
    usage = {
        UsageKey(HOUR - 1, "lab", "ada", "m", "a"): [1, 10, 100, 0],
        UsageKey(HOUR, "lab", "bob", "m", "b"): [2, 20, 2**50, 7],
        UsageKey(HOUR + 1, "ci", "", "n", "a"): [4, 40, 400, 0],
    }
    for batch in "12":
        await store.add_usage(batch, usage, {Spender(DAY, "lab", ""): 3})
    assert await report(store, "client") == {
        ("lab",): [6, 60, 2**51 + 200, 14],
        ("ci",): [8, 80, 800, 0],
    }
    assert set(await report(store, "day", "model")) == {(DAY - 1, "m"), (DAY, "m"), (DAY, "n")}
    assert set(await report(store, "user", since=HOUR, client="lab")) == {("bob",)}
    assert await store.spent(DAY) == {Spender(DAY, "lab", ""): 6}
    assert not await store.spent(DAY + 1)
    await store.prune_usage(HOUR + 1, DAY)
    assert set(await report(store, "client")) == {("ci",)}


async def test_the_cluster_adds_a_batch_once_although_its_reply_was_lost(valkey):
    store = ClusterState(valkey.url)
    for _ in range(2):
        await store.add_usage("same", {UsageKey(HOUR, "c", "", "m", "a"): [1, 1, 1, 0]}, {})
    assert await report(store, "client") == {("c",): [1, 1, 1, 0]}
    valkey.kill()
    with pytest.raises(StateError, match="the cluster's store failed"):
        await store.documents("keys")
    await store.close()


async def test_format_1_opens_whole(fleet, store_url, tmp_path):
    if store_url:
        store = ClusterState(store_url)
        for command in json.loads((FIXTURES / "state-format-1.json").read_text()):
            await store._redis.execute_command(*command)
        await store.close()
    shutil.copy(FIXTURES / "state-format-1.db", tmp_path / "state.db")
    a = await fleet.backend()
    corral = await fleet.corral(
        a, state={"path": "state.db", "usage_max_age": "36500d"}, cluster={"url": store_url}
    )
    key = {"X-Api-Key": "corral-the-key-of-the-fixture"}
    assert (await corral.get("/corral/usage?since=36500d&by=day,user", key)).json["usage"] == [
        {
            "day": "2024-10-04",
            "user": "ada",
            "requests": 2,
            "prompt_tokens": 30,
            "completion_tokens": 40,
            "estimated_tokens": 5,
        }
    ]
    (listed,) = (await corral.get("/corral/keys")).json["keys"]
    assert (listed["name"], listed["per_user"]["tokens_per_day"]) == ("lab", 1000)
    assert corral.core.pool.missed["away", "m:latest"].outdated == ("old",)


@pytest.mark.parametrize("harm", ["newer", "nonsense", "foreign"])
async def test_a_file_that_cannot_be_used_is_reported_and_left_alone(fleet, tmp_path, harm):
    shutil.copy(FIXTURES / "state-format-1.db", path := tmp_path / "state.db")
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2" if harm == "newer" else "PRAGMA application_id = 7")
    if harm == "nonsense":
        path.write_bytes(b"not a database" * 99)
    before = path.read_bytes()
    local = {"name": "local", "networks": ["127.0.0.1"]}
    corral = await fleet.corral(await fleet.backend(), state={"path": path}, clients=[local])
    assert (await corral.chat()).answer.is_complete
    assert (await corral.get("/corral/usage")).status == 503
    assert str(path) in (await corral.status())["warnings"][0]
    assert path.read_bytes() == before


async def test_the_file_is_its_owners_alone(tmp_path):
    store = SqliteState(tmp_path / "state.db")
    await store.put("keys", "name", "{}")
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob("state.db*")} == {0o600}
    await store.close()
