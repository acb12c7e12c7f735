import asyncio
import json
import re
import shutil
import time
from datetime import datetime
from urllib.parse import quote

import pytest

from app.features.history import store
from app.settings.units import parse_moment
from simulator.processes import ROOT
from simulator.spec import NEW, OLD
from simulator.wire import Refusal
from tests.support.processes import run_corral
from tests.support.waiting import eventually

virtual = pytest.mark.virtual
PROBES = {"interval": "5s", "timeout": "2s"}
CLIENTS = [{"name": each, "key": each} for each in ("ana", "scripts")]
CLIENTS.append({"name": "boss", "key": "boss", "admin": True})
ANA, SCRIPTS, BOSS = ({"X-Api-Key": each["name"]} for each in CLIENTS)


async def past(corral, query="", who=None):
    return (await corral.get(f"/corral/requests?{query}", who)).json["requests"]


@virtual
@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions", "/v1/messages"])
async def test_time_is_split_with_or_without_timings_and_outlasts_a_restart(fleet, path, version):
    speeds = {"load_seconds": 8, "prompt_tokens_per_second": 100, "tokens_per_second": 4}
    corral = await fleet.corral(a := await fleet.backend(version=version, **speeds), health=PROBES)
    for words in ("secret ", "hidden "):
        await corral.chat(words * 200, path)
    await corral.stop()
    warm, cold = await past(await fleet.corral(a))
    assert (cold["cause"][:29], warm["load_seconds"]) == ("a had to load m:latest, which", 0)
    assert cold["load_seconds"] == pytest.approx(8, abs=2)
    assert (warm["reading_seconds"], warm["writing_seconds"]) == pytest.approx((2, 3), abs=0.4)
    assert warm["first_token_seconds"] == pytest.approx(2.2, abs=0.4)
    assert (warm["context"], warm["truncated"], warm["status"]) == (4096, False, 200)
    assert [(each["backend"], each["fault"]) for each in warm["attempts"]] == [("a", None)]


@virtual
async def test_a_wait_is_put_down_to_those_ahead_whose_names_only_an_admin_sees(fleet):
    a = await fleet.backend(tokens_per_second=4)
    corral = await fleet.corral(a.entry(slots=1), clients=CLIENTS, health=PROBES)
    batch = asyncio.ensure_future(corral.chats(4, headers=SCRIPTS))
    await asyncio.sleep(0.1)
    await corral.chat(headers=ANA | {"X-Request-Id": "mine", "X-Corral-Priority": "low"})
    await batch
    (mine,) = await past(corral, "id=mine", BOSS)
    assert mine["cause"] == "waited 12 s behind 4 requests from scripts"
    for path in ("requests", "requests?id=mine", "timeline", "status"):
        assert b"scripts" not in (await corral.get(f"/corral/{path}", ANA)).body
    assert (await past(corral, "id=mine", ANA))[0]["cause"].endswith("from other clients")
    assert await past(corral, "id=mine", SCRIPTS) == []
    assert (await corral.get("/corral/requests?client=scripts", ANA)).status == 403
    for who, requests in [(ANA, 1), (BOSS, 5)]:
        assert sum((await corral.get("/corral/timeline", who)).json["requests"]) == requests


@virtual
async def test_faults_and_cuts_are_kept_and_logged_and_text_is_not(fleet, tmp_path, caplog):
    a, b = await fleet.pair(context=512)
    corral = await fleet.corral(a, b.entry(tier=1), state={"path": tmp_path / "state.db"})
    await corral.chat("secret " * 900)
    a.refusal = Refusal(500, a.spec.out_of_memory_message + " for secret")
    b.refusal = Refusal(500, b.spec.crash_message)
    await corral.chat("secret")
    failed, cut = await past(corral)
    assert cut["truncated"]
    assert cut["cause"].startswith("its prompt was cut to fit a context of 512 tokens")
    assert [each["fault"] for each in failed["attempts"]][:2] == ["load", "crash"]
    assert failed["cause"] == "a ran out of memory (status 500); b had the model crash (status 500)"
    assert await past(corral, "failed=1") == [failed]
    await corral.stop()
    logged = [each for record in caplog.records for each in getattr(record, "requests", ())]
    assert {"first_token_seconds", "context", "degraded"} < logged[0].keys()
    assert logged[1]["faults"].startswith("a:load,b:crash")
    assert b"secret" not in (tmp_path / "state-history.db").read_bytes()


@virtual
async def test_filters_and_pages(fleet):
    corral = await fleet.corral(await fleet.backend("m", "n", tokens_per_second=10), health=PROBES)
    for number in range(6):
        await corral.chat(
            model="mn"[number % 2], limit=6 - number, headers={"X-Request-Id": f"r{number}"}
        )
        await asyncio.sleep(60)

    async def ids(query):
        return "".join(each["id"][1] for each in await past(corral, query))

    assert await ids("") == "543210"
    assert await ids("slowest=1&model=N") == "135"
    assert await ids("since=4.5m&until=90s") == "432"
    assert await ids(f"since={(await past(corral, 'id=r3'))[0]['time'][:19]}") == "543"
    assert await ids(f"client={quote(chr(39) + ' OR 1=1 --')}") == ""
    seen, page = "", ""
    while page is not None:
        reply = (await corral.get(f"/corral/requests?limit=4&page={page}")).json
        seen, page = seen + "".join(each["id"][1] for each in reply["requests"]), reply["next"]
    assert seen == "543210"
    for mistake in ("since=3", "until=soon", "since=1h&until=2h", "page=x", "limit=0"):
        assert (await corral.get(f"/corral/requests?{mistake}")).status == 400
    (hour,) = (await corral.get("/corral/usage?by=hour")).json["usage"]
    assert (hour["hour"], hour["requests"]) == (
        time.strftime("%Y-%m-%dT%H:00Z", time.gmtime(time.time())),
        6,
    )


@virtual
async def test_it_is_bounded_by_age_and_by_number(fleet, monkeypatch):
    monkeypatch.setattr(store, "MOST_REQUESTS", 3)
    corral = await fleet.corral(
        await fleet.backend(), state={"history_max_age": "3m"}, health=PROBES
    )
    await corral.chats(5)
    await asyncio.sleep(125)
    assert len(await past(corral)) == 3
    await asyncio.sleep(125)
    assert await past(corral) == []


@virtual
async def test_with_a_max_age_of_zero_nothing_is_written(fleet, tmp_path):
    state = {"history_max_age": 0, "path": tmp_path / "state.db"}
    corral = await fleet.corral(await fleet.backend(), state=state)
    await corral.chat()
    await asyncio.sleep(3)
    assert await past(corral) == []
    assert not [*tmp_path.glob("*history*")]


@virtual
async def test_a_file_that_cannot_be_used_is_a_warning_and_fails_no_request(fleet, tmp_path):
    (tmp_path / "state-history.db").write_text("something else entirely, and long enough to tell")
    corral = await fleet.corral(await fleet.backend(), state={"path": tmp_path / "state.db"})
    assert (await corral.chat()).status == 200
    assert (await corral.get("/corral/requests")).status == 503
    assert "past requests are not being kept" in (await corral.status())["warnings"][0]


@virtual
async def test_lanes_show_what_each_backend_was_doing(fleet):
    a = await fleet.backend(load_seconds=10, tokens_per_second=0.6)
    corral = await fleet.corral(a, health={"interval": "1s"})
    await corral.chat()
    await corral.post("/corral/backends/a/pause", {"for": "5s"})
    await asyncio.sleep(8)
    await a.kill()
    await asyncio.sleep(17)
    timeline = (await corral.get("/corral/timeline?span=hour")).json
    seconds = dict(
        zip(timeline["states"], map(sum, zip(*timeline["backends"]["a"], strict=True)), strict=True)
    )
    expected = {"seen": 55, "loading": 10, "busy": 20, "paused": 5, "down": 15, "asleep": 0}
    assert seconds == pytest.approx(expected, abs=2)


@virtual
@pytest.mark.parametrize(("idle", "is_advised"), [(600, True), (30, False)])
async def test_loads_after_idle_expiry_bring_advice(fleet, idle, is_advised):
    a = await fleet.backend(load_seconds=5, tokens_per_second=4)
    corral = await fleet.corral(a, health={"interval": "10m"})
    for _ in range(5):
        await corral.chat()
        a.inference.machine.runners.clear()
        asyncio.get_running_loop().hold_up(idle)
        await corral.get("/api/ps")
    assert any("OLLAMA_KEEP_ALIVE" in e for e in (await corral.status())["warnings"]) == is_advised


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2h", "2027-01-05 10:00"),
        ("9:30", "2027-01-05 09:30"),
        ("15:00", "2027-01-04 15:00"),
        ("Yesterday  3:00", "2027-01-04 03:00"),
        ("2027-01-02", "2027-01-02 00:00"),
        ("2027-01-02 15:00", "2027-01-02 15:00"),
        ("2027-01-02T15:00:00.250 02:00", "2027-01-02 15:00:00.250+02:00"),
    ],
)
def test_moments_as_people_write_them(text, meant):
    noon = datetime(2027, 1, 5, 12).timestamp()
    assert parse_moment(text, noon) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize("text", ["2027-01-02 15.30", "2027-01-02 09:00-10:00", "2027-01-02T15,5"])
def test_a_moment_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="expected an age"):
        parse_moment(text, time.time())


async def test_the_command_lists_explains_and_exports(fleet):
    corral = await fleet.corral(await fleet.backend())
    await corral.chat(headers={"X-Request-Id": "fine"})
    await corral.chat(model="=cmd()")
    await corral.chat(model="m\nAttempt 9", headers={"X-Request-Id": "fine"})
    await eventually(corral.is_idle)
    ways = (["--since", "1h"], ["fine"], ["--csv", "--failed"], ["--json"], ["absent"])
    listed, story, table, document, absent = await asyncio.gather(
        *(run_corral("requests", *each, "--url", corral.url) for each in ways)
    )
    assert len(listed.stdout.splitlines()) == 4
    assert re.findall(r"(?m)^Attempt \d", story.stdout) == ["Attempt 1"]
    assert ",'=cmd()," in table.stdout
    assert len(json.loads(document.stdout)["requests"]) == 3
    assert (absent.returncode, absent.stderr) == (1, "corral: no request matches\n")


@virtual
async def test_without_keys_a_client_is_an_address(fleet):
    corral = await fleet.corral(await fleet.backend(), trusted_proxies=["127.0.0.1"])
    one, other = ({"X-Forwarded-For": f"192.0.2.{each}"} for each in (1, 2))
    await corral.chat(headers=one)
    assert [each["client"] for each in await past(corral, who=one)] == ["192.0.2.1"]
    assert await past(corral, who=other) == []


async def test_a_file_in_format_1_opens_whole(fleet, tmp_path):
    shutil.copy(ROOT / "tests" / "fixtures" / "history-format-1.db", tmp_path / "state-history.db")
    state = {"path": tmp_path / "state.db", "history_max_age": "36500d"}
    (row,) = await past(await fleet.corral(await fleet.backend(), state=state))
    assert datetime.fromisoformat(row.pop("time")).timestamp() == 1_798_000_000
    assert [*row.values()][:-1] == [
        *("id", "client", "user", "model", "backend", 200, "ok", 30, 1, 2, 3, 4, 5, 6, 7),
        *("/path", "step", "error", "degraded", True, 8, 9, 10),
        [{"backend": "a", "seconds": 11, "why": "why", "fault": "load", "cause": "cause"}],
    ]


@virtual
async def test_a_wait_that_ended_in_a_timeout_is_explained_too(fleet):
    a = await fleet.backend(tokens_per_second=2)
    corral = await fleet.corral(a.entry(slots=1), queue={"timeout": 3})
    await corral.chats(2)
    (late,) = await past(corral, f"id={(await past(corral, 'failed=1'))[0]['id']}")
    assert late["cause"].endswith("it waited 3.0 s behind 1 request from 127.0.0.1")


@virtual
async def test_half_a_character_in_a_name_spoils_neither_status_nor_history(fleet):
    corral = await fleet.corral(await fleet.backend())
    await corral.chat()
    assert (await corral.chat(model="\ud800")).status == 400
    assert (await corral.status())["failures"][0]["asked_model"] == "?"
    assert len(await past(corral)) == 2


@virtual
async def test_whose_prompts_are_cut_is_told_only_to_them_and_to_admins(fleet):
    corral = await fleet.corral(await fleet.backend(context=512), clients=CLIENTS)
    await corral.chat("word " * 900, headers=SCRIPTS)
    told = [bool((await corral.status(who))["warnings"]) for who in (SCRIPTS, BOSS, ANA)]
    assert told == [True, True, False]


async def test_a_pipeline_and_its_step_are_told_apart(fleet):
    pipelines = {"p": {"steps": [{"name": "only", "model": "m"}]}}
    corral = await fleet.corral(await fleet.backend(), pipelines=pipelines)
    await corral.chat(model="p")
    printed = (await run_corral("requests", "--url", corral.url)).stdout
    step, whole = printed.splitlines()[1:]
    assert ("m:latest (step only)" in step, "its steps took" in whole) == (True, True)


@virtual
async def test_a_refusal_is_found_under_any_spelling_of_its_model(fleet):
    clients = [{"name": "ana", "key": "ana", "models": ["n"]}]
    corral = await fleet.corral(await fleet.backend("m", "n"), clients=clients)
    for model in ("m", "M:latest"):
        await corral.chat(model=model, headers=ANA)
    assert [len(await past(corral, f"model={e}", ANA)) for e in ("M", "m:latest", "n")] == [2, 2, 0]
