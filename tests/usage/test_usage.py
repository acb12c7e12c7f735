import asyncio
import csv
import io
import json
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from app.access import users
from app.settings import load_settings
from app.storage.sqlite import SqliteState
from app.storage.state import StateError
from simulator.answers import GENERATING
from simulator.inference import Sabotage
from simulator.processes import ROOT
from simulator.spec import NEW, OLD
from tests.support.processes import run_corral
from tests.support.waiting import eventually

CLIENTS = [
    {"name": "webui", "key": "webui", "user_header": "X-User", "per_user": {"max_concurrent": 1}},
    {"name": "script", "key": "script"},
    {"name": "local", "networks": ["127.0.0.1"], "admin": True},
]


def as_user(name, key="webui"):
    return {"X-Api-Key": key, "X-User": name}


async def usage(corral, by="client", headers=None):
    """Each row as its names, requests, prompt, answer and estimated tokens."""
    rows = (await corral.get(f"/corral/usage?by={by}", headers)).json["usage"]
    return [
        (*(row | {"estimated_tokens": row.get("estimated_tokens", 0)}).values(),) for row in rows
    ]


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("path", GENERATING)
async def test_every_dialect_is_counted_and_its_client_sees_no_change(fleet, path, version):
    a = await fleet.backend(version=version)
    corral, direct = await fleet.corral(a), fleet.client(a.url)
    prompt = (await direct.chat("one two", stream=False)).json["prompt_eval_count"]
    for stream in (True, False):
        through, plain = [
            await each.chat("one two", path, stream=stream) for each in (corral, direct)
        ]
        assert [*map(set, through.answer.frames)] == [*map(set, plain.answer.frames)]
    assert await usage(corral, "model,backend") == [("m:latest", "a", 2, 2 * prompt, 24, 0)]


async def test_a_stopped_answer_is_estimated_and_a_refused_one_is_free(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    a.inference.sabotage = Sabotage("stall", after_tokens=4)
    async with corral.stream("x" * 40) as response:
        for _ in range(4):
            await response.content.readline()
    await eventually(corral.holds_nothing)
    await corral.chat(model="missing")
    assert await usage(corral) == [("anonymous", 1, 10, 4, 14)]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_does_not_pay_for_work_that_is_repeated(fleet, stream):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b)
    a.inference.sabotage = Sabotage("crash", after_tokens=4)
    last = (await corral.chat(stream=stream)).answer.frames[-1]
    assert (a.served, bool(b.served)) == (1, True)
    assert await usage(corral) == [("anonymous", 1, last["prompt_eval_count"], 12, 4 * stream)]


async def test_steps_and_pieces_count_as_one_request(fleet):
    a, b = await fleet.pair("m", "embed")
    steps = [{"name": name, "model": "m", "prompt": "{{ input }}"} for name in ("one", "two")]
    corral = await fleet.corral(a, b, pipelines={"both": {"steps": steps}})
    await corral.chat(model="both")
    embedded = await corral.post("/api/embed", {"model": "embed", "input": ["a text"] * 300})
    assert await corral.metric("corral_split_calls_total") == 1
    rows = {name: counts for name, *counts in await usage(corral, "model")}
    assert rows["embed:latest"] == [1, embedded.json["prompt_eval_count"], 0, 0]
    assert (rows["both:latest"], rows["m:latest"][::2]) == ([1, 0, 0, 0], [0, 24])


async def test_users_are_believed_from_one_client_and_reach_no_backend_or_label(fleet):
    a = await fleet.backend(slots=9)
    corral = await fleet.corral(a.entry(slots=9), clients=CLIENTS)
    gate, first = a.hold(), asyncio.ensure_future(corral.chat(headers=as_user("ada")))
    await eventually(lambda: a.log)
    refused = await corral.chat(headers=as_user("ada"))
    assert (refused.status, "user ada of client webui" in refused.json["error"]) == (429, True)
    others = asyncio.gather(
        *(corral.chat(headers=as_user("bob", key)) for key in ("webui", "script"))
    )
    await eventually(lambda: len(a.log) == 3)
    gate.set()
    await first, await others

    everyone = [row[:3] for row in await usage(corral, "client,user")]
    assert everyone == [("script", None, 1), ("webui", "ada", 1), ("webui", "bob", 1)]
    assert [row[0] for row in await usage(corral, headers={"X-Api-Key": "script"})] == ["script"]
    assert "ada" not in str([[*each.headers.values()] for each in a.log])
    assert b'"ada"' not in (await corral.get("/metrics")).body
    assert [each["user"] for each in (await corral.status())["recent"]].count("ada") == 2


async def test_names_are_bounded_and_stay_text(fleet, monkeypatch):
    monkeypatch.setattr(users, "MOST_A_DAY", 3)
    corral = await fleet.corral(await fleet.backend(), clients=CLIENTS)
    for name in ('=1+1,"x"', "[red]\x9b2J", "x" * 999, "fourth", "fifth"):
        await corral.chat(headers=as_user(name))

    async def printed(*flags):
        return (await run_corral("usage", "--by", "user", *flags, CORRAL_URL=corral.url)).stdout

    names = [row["user"] for row in json.loads(await printed("--json"))["usage"]]
    assert names == ["(others)", '=1+1,"x"', "[red]\x9b2J", "x" * 200]
    rows = [*csv.DictReader(io.StringIO(await printed("--csv")))]
    assert (rows[0]["requests"], rows[1]["user"]) == ("2", '\'=1+1,"x"')
    table = await printed()
    assert ("[red]" in table, "\x9b" in table) == (True, False)


@pytest.mark.parametrize("query", ["since=7", "since=ages", "by=prompt", "by="])
async def test_a_bad_query_names_its_mistake(fleet, query):
    reply = await (await fleet.corral(await fleet.backend())).get(f"/corral/usage?{query}")
    assert (reply.status, reply.json["error"][:2]) == (400, query[:2])


async def test_usage_is_saved_unasked_and_outlasts_a_kill(fleet, processes):
    settings = {"backends": [(await fleet.backend()).entry()], "state": {"path": "state.db"}}
    first = await processes.corral(**settings)
    await fleet.client(first.url).chats(3)

    def is_saved():
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect("file:state.db?mode=ro", uri=True)) as db,
        ):
            return db.execute("SELECT sum(requests) FROM usage").fetchone() == (3,)

    await eventually(is_saved)
    first.kill()
    assert (await usage(fleet.client((await processes.corral(**settings)).url)))[0][1] == 3


@pytest.mark.virtual  # in time, the contexts that it has learned would be saved
async def test_with_an_age_of_zero_nothing_is_recorded_or_rewritten(fleet, tmp_path):
    a = await fleet.backend()
    corral = await fleet.corral(a, state={"usage_max_age": 0})
    await corral.chat(path="/v1/chat/completions")
    assert (await usage(corral), [*tmp_path.rglob("state.db")]) == ([], [])
    assert b"stream_options" not in a.log[0].body


async def test_the_small_lab_in_the_docs_works(fleet):
    text = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs" / "users.md").read_text())[1]
    backends = [await fleet.backend("qwen3") for _ in range(3)]
    for host, backend in zip(("gpu-1", "gpu-2", "laptop"), backends, strict=True):
        text = text.replace(host, backend.url)
    Path("lab.yaml").write_text(text.replace("0.0.0.0:11435", "127.0.0.1:0"))
    corral = await fleet.corral(load=lambda: load_settings(Path("lab.yaml")))
    await eventually(lambda: backends[0].inference.machine.runners)
    person = {"Authorization": "Bearer change-me", "X-OpenWebUI-User-Email": "ada@example.com"}
    assert (await corral.chat(model="qwen3", headers=person)).answer.is_complete
    (quota,) = (await corral.get("/corral/quotas")).json["quotas"]
    assert (quota["user"], quota["tokens"] > 12) == ("ada@example.com", True)


async def test_a_report_has_what_a_full_disk_has_not_taken(fleet):
    corral, script = (
        await fleet.corral(await fleet.backend(), clients=CLIENTS),
        as_user("", "script"),
    )
    await corral.chat(headers=script)
    ((_, *one),) = await usage(corral)

    async def refuse(*_):
        raise StateError("database or disk is full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SqliteState, "add_usage", refuse)
        for times in (2, 3):
            await corral.chat(headers=script)
            await corral.chat(headers=as_user("ada"))
            assert await usage(corral, headers=script) == [("script", *(times * n for n in one))]
        while_full = await usage(corral, "hour,user,day,model,backend,client")
    assert await usage(corral, "hour,user,day,model,backend,client") == while_full
