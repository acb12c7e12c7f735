"""One suite for both stores."""

import asyncio

import pytest

from app.cluster.conversations import ClusterStore
from app.features.conversations.archive import copy_all
from app.features.conversations.sqlite import SqliteStore
from app.features.conversations.store import ConversationKey, Head, Turn

NOW = 1_800_000_000_000_000


def turn(text):
    return Turn("native", [{"role": "user", "content": text}], {"stop": []})


def head(key, turns=1, updated=NOW):
    return Head(*key, created=NOW, updated=updated, model="m", turns=turns, mark=2**32 - 1)


@pytest.fixture(params=["sqlite", "cluster"])
def store_url(request):
    return request.getfixturevalue("valkey").url if request.param == "cluster" else None


@pytest.fixture
async def store(store_url, tmp_path):
    yield (store := ClusterStore(store_url) if store_url else SqliteStore(tmp_path / "store.db"))
    await store.close()


@pytest.mark.parametrize(
    "name", ["plain", "../x", "'; DROP TABLE turns; --", '", "', "日本*", "a:b"]
)
async def test_what_is_appended_comes_back(store, name):
    key, turns = ConversationKey(name, name), [turn("\0 \ud800 é"), turn("two")]
    assert await store.load(key) is None
    assert await store.append(head(key), turns[:1])
    assert await store.append(head(key, 2, NOW + 9), turns[1:])
    assert await store.load(key) == (head(key, 2, NOW + 9), turns)
    assert await store.load(ConversationKey("", name)) is None
    assert [await store.delete(key), await store.delete(key)] == [True, False]
    assert (await store.load(key), await store.page(None, None, 9)) == (None, [])
    assert await store.owners(name) == []


async def test_a_turn_must_follow_on_from_the_stored_ones(store):
    key = ConversationKey("", "id")
    racing = await asyncio.gather(*(store.append(head(key), [turn(text)]) for text in "abc"))
    assert sorted(racing) == [False, False, True]
    await store.delete(key)
    assert not await store.append(head(key, 2), [turn("after a delete")])


async def test_paging_misses_nothing_even_at_one_instant(store):
    for number in range(25):
        await store.append(head(ConversationKey("xy"[number % 2], str(number))), [turn("hi")])
    for owner, expected in ((None, range(25)), ("y", range(1, 25, 2))):
        seen = []
        while page := await store.page(owner, seen[-1].updated if seen else None, 4):
            seen += page
        assert [int(each.id) for each in seen] == [*reversed(expected)]


async def test_pruning_goes_by_age_and_owner(store):
    for number in range(450):
        await store.append(
            head(ConversationKey("x", str(number)), updated=NOW + number), [turn("hi")]
        )
    await store.append(head(ConversationKey("y", "0"), updated=NOW - 5), [turn("hi")])
    assert await store.owners("0") == ["x", "y"]
    assert await store.prune("x", NOW + 448) == 448
    assert await store.prune(None, NOW) == 1
    assert [each.id for each in await store.page(None, None, 9)] == ["449", "448"]


async def test_copying_keeps_what_the_target_has(store, tmp_path):
    source = SqliteStore(tmp_path / "source.db")
    await source.append(head(ConversationKey("", "new"), 2), [turn("one"), turn("two")])
    await source.append(
        head(ConversationKey("", "both"), updated=NOW + 5), [turn("from the source")]
    )
    await store.append(
        head(ConversationKey("", "both"), updated=NOW + 9), [turn("from the target")]
    )
    assert await copy_all(source, store) == (1, 1)
    assert await store.load(ConversationKey("", "new")) == await source.load(
        ConversationKey("", "new")
    )
    assert (await store.load(ConversationKey("", "both")))[1] == [turn("from the target")]
    await source.close()
