import asyncio
import time
from datetime import UTC, datetime

import pytest
from aiohttp import web

from simulator.answers import Answer
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual
PROBES = {"interval": "1s", "timeout": "2s"}


def loaded(backend):
    return set(backend.inference.machine.runners)


def from_now(start, end):
    """Hours that begin and end so many minutes from now."""
    ends = (time.localtime(time.time() + 60 * each) for each in (start, end))
    return "-".join(time.strftime("%H:%M", each) for each in ends)


async def backend_status(corral, headers=None):
    return (await corral.status(headers))["backends"][0]


async def test_an_answer_moves_and_the_models_are_unloaded_even_kept_ones(fleet):
    a, b = await fleet.pair("m", "embed", tokens_per_second=5, answer_tokens=40)
    corral = await fleet.corral(a.entry(keep_loaded=["m", "embed"]), b.entry(tier=1))
    await eventually(lambda: len(loaded(a)) == 2)
    whole = (await corral.chat()).answer.text
    async with corral.stream() as response:
        first = await response.content.readline()
        paused = await corral.post("/corral/backends/a/pause")
        await eventually(lambda: b.in_flight and not loaded(a), timeout=3)
        assert Answer(first + await response.read()).text == whole
    assert paused.json == {"name": "a", "paused": True, "until": None}
    await asyncio.sleep(30)
    assert not loaded(a)
    assert (await corral.chat()).backend == "b"
    assert await corral.metric("corral_backend_paused", backend="a") == 1
    assert await corral.metric("corral_preemptions_total") == 0

    await corral.post("/corral/backends/a/resume")
    await eventually(lambda: len(loaded(a)) == 2)


async def test_an_answer_that_cannot_move_finishes_and_new_work_is_told_why(fleet):
    corral = await fleet.corral(a := await fleet.backend(tokens_per_second=2))
    running = asyncio.ensure_future(corral.chat())
    await asyncio.sleep(1)
    await corral.post("/corral/backends/a/pause")
    refused = await corral.chat()
    assert (refused.status, refused.json["error"][-11:]) == (503, "a is paused")
    assert (await corral.status())["unavailable_models"] == {"m:latest": "a is paused"}
    assert (await running).answer.is_complete
    await eventually(lambda: not loaded(a))


@pytest.mark.parametrize(
    ("kept", "expires_in", "stays"), [([], 1e9, True), (["m"], 300, True), (["m"], 1e9, False)]
)
async def test_a_restart_during_a_pause_unloads_only_what_corral_must_have_kept(
    fleet, kept, expires_in, stays
):
    entry = (a := await fleet.backend()).entry(keep_loaded=kept)
    corral = await fleet.corral(entry, health=PROBES)
    await corral.post("/corral/backends/a/pause")
    await asyncio.sleep(2)
    await fleet.client(a.url).chat()
    listing = (await fleet.client(a.url).get("/api/ps")).json
    listing["models"][0]["expires_at"] = datetime.fromtimestamp(
        time.time() + expires_in, UTC
    ).isoformat()

    async def list_loaded(_):
        return web.json_response(listing) if loaded(a) else None

    a.answer_with(list_loaded, "/api/ps")
    await asyncio.sleep(10)
    await corral.stop()
    assert loaded(a), "its owner may load models during a pause"
    await fleet.corral(entry, health=PROBES)
    await asyncio.sleep(10)
    assert bool(loaded(a)) == stays


@pytest.mark.parametrize(("action", "undo"), [("pause", "resume"), ("drain", "undrain")])
async def test_a_process_that_has_yet_to_read_a_pause_can_end_it(fleet, action, undo):
    a = await fleet.backend()
    one, two = await fleet.corral(a), await fleet.corral(a)
    await one.post(f"/corral/backends/a/{action}")
    await two.post(f"/corral/backends/a/{undo}")
    await asyncio.sleep(10)
    assert [(await each.chat()).status for each in (one, two)] == [200, 200]


async def test_a_pause_ends_on_time_and_with_a_drain_survives_a_restart(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b, health=PROBES)
    until = (await corral.post("/corral/backends/a/pause", {"for": "2m"})).json["until"]
    assert datetime.fromisoformat(until).timestamp() == pytest.approx(time.time() + 120, abs=2)
    await corral.post("/corral/backends/b/drain")
    await corral.stop()
    corral = await fleet.corral(a, b, health=PROBES)
    assert "a is paused, b is draining" in (await corral.chat()).json["error"]
    assert (await backend_status(corral))["paused_until"] == until
    await asyncio.sleep(121)
    assert (await corral.chat()).backend == "a"


async def test_a_pause_holds_and_says_so_if_it_cannot_be_stored(fleet, tmp_path):
    (file := tmp_path / "state.db").write_text("not a database, and long enough to be read as one")
    boss = {"name": "boss", "networks": ["127.0.0.1"], "admin": True}
    corral = await fleet.corral(await fleet.backend(), state={"path": file}, clients=[boss])
    assert (
        "a restart would undo it" in (await corral.post("/corral/backends/a/pause")).json["warning"]
    )
    await asyncio.sleep(5)
    assert (await corral.chat()).status == 503


@pytest.mark.parametrize("body", [{"for": "2"}, {"for": "soon"}, {"for": 0}, {"four": "2h"}])
async def test_a_length_that_is_not_clear_pauses_nothing(fleet, body):
    corral = await fleet.corral(await fleet.backend())
    assert (await corral.post("/corral/backends/a/pause", body)).status == 400
    assert (await corral.chat()).status == 200


async def test_hours_pause_it_and_a_resume_lasts_until_the_next_boundary(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(hours=from_now(2, 4)), health=PROBES)
    assert (await corral.chat()).status == 503
    resumed = (await corral.post("/corral/backends/a/resume")).json
    assert datetime.fromisoformat(resumed["until"]).timestamp() == (time.time() // 60 + 4) * 60
    for _ in range(3):
        assert (await corral.chat()).status == 200
        await asyncio.sleep(60)
    await asyncio.sleep(61)
    assert (await corral.chat()).status == 503
    assert not loaded(a)


async def test_a_boundary_that_was_missed_corrects_itself(fleet):
    corral = await fleet.corral((await fleet.backend()).entry(hours=from_now(0, 60)))
    for hours, status in [(0, 200), (3, 503), (21, 200)]:
        asyncio.get_running_loop().date_offset += hours * 3600
        await asyncio.sleep(1)
        assert (await corral.chat()).status == status


async def test_an_owner_may_pause_their_own_machine_and_nothing_else(fleet):
    corral = await fleet.corral(*await fleet.pair())
    assert (await corral.post("/corral/keys", {"name": "ana", "owns": ["z"]})).status == 400
    ana = {
        "X-Api-Key": (await corral.post("/corral/keys", {"name": "ana", "owns": ["a"]})).json["key"]
    }
    expected = {"a/pause": 200, "a/resume": 200, "a/wake": 409, "a/drain": 403, "a/undrain": 403}
    expected |= {"b/pause": 403, "b/resume": 403, "b/wake": 403, "z/pause": 403}
    for path, status in expected.items():
        assert (await corral.post(f"/corral/backends/{path}", headers=ana)).status == status, path
    for path in ("/corral/reload", "/corral/restart", "/corral/keys", "/api/pull"):
        assert (await corral.post(path, {"model": "m"}, ana)).status == 403
    assert [each["owned"] for each in (await corral.status(ana))["backends"]] == [True, False]


async def test_a_foreign_page_on_the_owners_machine_is_not_the_owner(fleet):
    ana = {"name": "ana", "networks": ["127.0.0.1"], "owns": "a"}
    corral = await fleet.corral(await fleet.backend(), clients=[ana], allowed_origins=["*"])
    foreign = {"Origin": "https://example.com"}
    assert (await corral.post("/corral/backends/a/pause", headers=foreign)).status == 403
    assert (await corral.post("/corral/backends/a/pause")).status == 200


async def test_a_stop_just_after_a_pause_still_unloads(fleet):
    corral = await fleet.corral(a := await fleet.backend())
    await corral.chat()
    await corral.post("/corral/backends/a/pause")
    await corral.stop()
    assert not loaded(a)
