"""Stored conversations' caches, saved to a real llama.cpp server's disk and restored."""

import asyncio
import signal

import pytest

from tests.support.conversations import Talker, take_turns
from tests.support.waiting import eventually

PATIENT = {"interval": "100ms", "timeout": "5s"}
BLANK = 100
"""A file with no tokens has fewer bytes than this."""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "caches").mkdir()
    return folder


@pytest.fixture
async def box(llama_cpp, folder):
    return await llama_cpp("smol", "--slot-save-path", folder)


def saved(folder):
    return [path for path in folder.iterdir() if path.stat().st_size > BLANK]


async def test_five_conversations_share_one_slot_and_survive_the_server(fleet, box, folder):
    corral = await fleet.corral({"name": "box", "url": box.url}, health=PATIENT)
    talkers = [Talker(name) for name in ("Ann", "Bo", "Cy", "Di", "Ed")]
    await take_turns(corral, talkers)
    listed = (await corral.get("/corral/conversations")).json["conversations"]
    assert {each["id"]: each["saved_on"] for each in listed} == {
        **dict.fromkeys(["Ann", "Bo", "Cy", "Di"], "box"),
        "Ed": None,
    }
    assert await take_turns(corral, talkers * 2) == [True] * 10

    await corral.chat("Not a conversation", model="smol", limit=1)  # for which Ed gives way
    box.kill()
    await asyncio.to_thread(box.start)
    await eventually(lambda: corral.has_states(box="up"))
    assert await take_turns(corral, talkers) == [True] * 5
    assert len(saved(folder)) == 5


async def test_a_clean_stop_saves_all_for_the_next_start(fleet, processes, box):
    settings, talker = {"backends": [{"name": "box", "url": box.url}]}, Talker("Ann")
    process = await processes.corral(**settings)
    await talker.turn(fleet.client(process.url))
    process.signal(signal.SIGTERM)
    await asyncio.to_thread(process.popen.wait)
    box.kill()
    await asyncio.to_thread(box.start)
    assert await talker.turn(fleet.client((await processes.corral(**settings)).url))


async def test_a_turn_goes_to_the_backend_that_has_its_file(fleet, llama_cpp, box):
    other = await llama_cpp()
    entries = [{"name": "other", "url": other.url}, {"name": "box", "url": box.url}]
    corral, talker = await fleet.corral(*entries, health=PATIENT), Talker("Ann")
    talker.headers |= (pin := {"X-Corral-Backend": "box"})
    await talker.turn(corral)
    await corral.chat(model="smol", limit=1, headers=pin)
    box.kill()
    await eventually(lambda: corral.has_states(box="down"))
    await asyncio.to_thread(box.start)
    await eventually(lambda: corral.has_states(box="up"))
    del talker.headers["X-Corral-Backend"]
    runner = corral.core.pool.backends["box"].runners["smol:latest"]
    await eventually(lambda: runner.caches.on_disk)
    assert await talker.turn(corral)


async def test_names_are_reused_and_deleted_conversations_are_blanked(fleet, box, folder):
    corral = await fleet.corral(box.url, health=PATIENT, conversations={"snapshots": 2})
    await take_turns(corral, [Talker(name) for name in ("Ann", "Bo", "Cy", "Di", "Ed")])
    assert len(saved(folder)) == len([*folder.iterdir()]) == 2
    assert (await corral.request("DELETE", "/corral/conversations/Di")).status < 300
    await eventually(lambda: len(saved(folder)) == 1)
    assert (await corral.post("/corral/conversations/prune?older_than=1ms")).status == 200
    await eventually(lambda: not saved(folder))


@pytest.mark.parametrize("harm", ["missing", "cut", "foreign"])
async def test_a_bad_file_only_costs_time(fleet, box, folder, harm):
    corral = await fleet.corral(box.url, health=PATIENT)
    ann = Talker("Ann")
    await take_turns(corral, [ann, Talker("Bo"), Talker("Cy")])
    anns, bos = sorted(folder.iterdir())
    if harm == "missing":
        anns.unlink()
    else:
        anns.write_bytes(anns.read_bytes()[:5000] if harm == "cut" else bos.read_bytes())
    assert not await ann.turn(corral)
    assert "Ann" in ann.said


async def test_clients_with_the_same_id_have_files_of_their_own(fleet, box, folder):
    keys = {"one": "1" * 20, "two": "2" * 20}
    clients = [{"name": name, "key": key} for name, key in keys.items()]
    corral = await fleet.corral(box.url, health=PATIENT, clients=clients)
    one, two = (Talker("same", key) for key in keys.values())
    two.name = "Another"
    await take_turns(corral, [one, two])
    assert await take_turns(corral, [one, two]) == [True, True]
    assert len(saved(folder)) == 2
