import asyncio
import random
import shutil
import sqlite3
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import aiohttp
import pytest

from simulator.answers import CHATTING
from simulator.processes import ROOT
from tests.support.waiting import eventually

FORMAT_1 = ROOT / "tests" / "fixtures" / "conversations-format-1.db"
ID = {"X-Corral-Conversation": "one"}
STORE = {"path": "store.db", "max_age": "36500d"}


async def test_a_file_in_format_1_opens_whole_and_can_be_carried_on(fleet):
    shutil.copy(FORMAT_1, "store.db")
    corral = await fleet.corral(a := await fleet.backend(), conversations=STORE)
    shown = (await corral.get("/corral/conversations/one")).json
    assert (shown["model"], shown["options"]) == ("m", {"num_predict": 2, "temperature": 0})
    assert [each["role"] for each in shown["messages"]] == ["system", *["user", "assistant"] * 2]
    assert shown["messages"][1] == {"role": "user", "content": "日本", "images": ["QQ=="]}
    assert (await corral.chat(headers=ID, model=None)).answer.is_complete
    assert a.bodies()[0]["messages"][:-1] == shown["messages"]


async def test_the_store_is_for_its_owner_alone(fleet, tmp_path):
    await (await fleet.corral(await fleet.backend())).chat(headers=ID)
    files = list((tmp_path / "data" / "corral").iterdir())
    assert len(files) == 4
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}


def change(statement):
    with closing(sqlite3.connect("store.db")) as db:
        db.execute(statement)


def overwrite(start):
    content = FORMAT_1.read_bytes()
    Path("store.db").write_bytes(content[:start] + b"\xff" * 4096 + content[start + 4096 :])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: change("PRAGMA user_version = 2"), "newer Corral"),
        (lambda: change("PRAGMA application_id = 7"), "another program's"),
        (lambda: overwrite(0), "not a database"),
        (lambda: overwrite(5 * 4096), "damaged|malformed"),
    ],
)
async def test_a_damaged_or_newer_file_is_reported_and_left_alone(fleet, spoil, cause):
    shutil.copy(FORMAT_1, "store.db")
    spoil()
    before = Path("store.db").read_bytes()
    corral = await fleet.corral(await fleet.backend(), conversations=STORE)
    refused = await corral.chat(headers=ID)
    assert refused.status == 503
    assert any(words in refused.json["error"] for words in cause.split("|"))
    assert (await corral.status())["warnings"] == [refused.json["error"]]
    assert (await corral.chat()).answer.is_complete
    assert Path("store.db").read_bytes() == before


@pytest.mark.parametrize("path", CHATTING)
@pytest.mark.parametrize("stream", [True, False])
async def test_a_turn_that_cannot_be_stored_is_no_success(fleet, path, stream):
    Path("file").touch()
    backend = await fleet.backend(tokens_per_second=1000)
    corral = await fleet.corral(backend, conversations={"path": "file/store.db"})
    reply = await corral.chat(path=path, headers=ID, stream=stream)
    assert "conversations are unavailable" in reply.answer.error
    assert b'"stop"' not in reply.body


async def test_an_answer_that_is_withheld_is_not_billed(fleet):
    Path("file").touch()
    corral = await fleet.corral(await fleet.backend(), conversations={"path": "file/store.db"})
    assert (await corral.chat(headers=ID, stream=False)).status == 503
    rows = (await corral.get("/corral/usage")).json["usage"]
    assert [(row["prompt_tokens"], row["completion_tokens"]) for row in rows] == [(0, 0)]


async def test_every_turn_that_a_client_saw_finish_survives_kills(fleet, processes):
    backend = await fleet.backend(slots=8, tokens_per_second=2000)
    chance, numbers, finished = random.Random(7), count(), {}

    async def talk(corral):
        with suppress(aiohttp.ClientError):
            while True:
                name, text = f"c{chance.randrange(20)}", f"turn {next(numbers)}"
                headers, path = {"X-Corral-Conversation": name}, chance.choice(CHATTING)
                answer = (
                    await corral.chat(text, path, headers, stream=chance.random() < 0.7)
                ).answer
                assert answer.is_complete
                finished[name, text] = answer.text

    for _ in range(8):
        process = await processes.corral(backends=[backend.entry(slots=8)])
        talkers = asyncio.gather(*(talk(fleet.client(process.url)) for _ in range(6)))
        goal = len(finished) + chance.randint(30, 70)
        await eventually(lambda goal=goal: len(finished) >= goal)
        await asyncio.sleep(chance.random() / 100)
        process.kill()
        await talkers

    corral, kept = fleet.client((await processes.corral(backends=[backend.entry()])).url), {}
    for name in {name for name, _ in finished}:
        messages = (await corral.get(f"/corral/conversations/{name}")).json["messages"]
        for asked, answered in zip(messages[::2], messages[1::2], strict=True):
            assert (asked["role"], len(answered["content"].split())) == ("user", 12)
            kept[name, asked["content"]] = answered["content"]
    assert finished.items() <= kept.items()


async def test_a_turn_that_times_out_while_the_disk_is_busy_leaves_no_trace(fleet):
    corral = await fleet.corral(await fleet.backend(), conversations=STORE)
    await corral.chat(headers=ID)
    with closing(sqlite3.connect("store.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert (
            await corral.chat(headers=ID | {"X-Corral-Timeout": "300ms"}, stream=False)
        ).status == 504
    assert (await corral.get("/corral/conversations/one")).json["turns"] == 1
