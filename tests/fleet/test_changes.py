import asyncio
import json
import random
from hashlib import sha256

import pytest
from aiohttp import web

from app.scheduling.health.blame import Timings
from simulator.wire import cut
from tests.support.fleet import open_stream
from tests.support.waiting import eventually

NO_PROBES = {"interval": "1h", "timeout": "5s"}


def lines(reply):
    return [json.loads(each) for each in reply.body.splitlines()]


def holders(model, *backends):
    return "".join(each.name for each in backends if model in each.library.models)


async def test_a_pull_shows_one_bar_succeeds_once_and_is_usable_at_once(fleet):
    a, b = await fleet.backend(), await fleet.backend(load_seconds=0.2)
    corral = await fleet.corral(a, b, health=NO_PROBES)
    progress = lines(await corral.post("/api/pull", {"model": "", "name": "new"}))
    steps = [each["status"] for each in progress if "digest" not in each]
    assert steps == ["pulling manifest", "writing manifest", "success"]
    completed = [each["completed"] for each in progress if "digest" in each]
    assert (completed == sorted(completed), 500 in completed, completed[-1]) == (True, True, 1000)
    for name in "ab":
        assert (await corral.chat(model="new", headers={"X-Corral-Backend": name})).status == 200


@pytest.mark.parametrize("how", ["error line", "status", "cut", "frozen", "nonsense"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_failing_target_fails_the_command_by_name(fleet, how, stream):
    a, b = await fleet.pair()
    corral = await fleet.corral(
        a,
        b,
        health={"interval": "10ms", "timeout": "400ms", "fall": 1},
        timings=Timings(frozen_after=0.1),
    )

    async def fail(request):
        if how == "status":
            return web.json_response({"error": "disk full"}, status=500)
        if how == "frozen":
            await b.freeze().wait()
        await (response := await open_stream(request)).write(b'{"status": "pulling manifest"}\n')
        if how == "cut":
            return cut(request)
        await response.write(b"<html>\n" if how == "nonsense" else b'{"error": "disk full"}\n')
        return response

    b.answer_with(fail)
    reply = await corral.post("/api/pull", {"model": "new", "stream": stream})
    assert reply.status == (200 if stream else 502)
    assert lines(reply)[-1]["error"].startswith("failed on b (done on a): b: ")
    assert b"success" not in reply.body
    assert len(b.log) == 1, "a change is never sent twice"


async def test_changes_keep_to_labels_and_globs_and_name_what_is_down(fleet):
    a, b, c = [await fleet.backend() for _ in range(3)]
    corral = await fleet.corral(a.entry(labels=["gpu"]), b.entry(models=["m", "small*"]), c)
    await corral.post("/api/pull", {"model": "big"})
    await corral.post("/api/pull", {"model": "small"}, {"X-Corral-Labels": "gpu"})
    assert (holders("big:latest", a, b, c), holders("small:latest", a, b, c)) == ("ac", "a")

    nowhere = await corral.post("/api/pull", {"model": "big"}, {"X-Corral-Labels": "tpu"})
    assert nowhere.json == {"error": "there is no backend with the labels tpu"}

    derived = await corral.post("/api/create", {"model": "small-too", "from": "small"})
    assert lines(derived)[-1] == {"status": "success"}
    assert holders("small-too:latest", a, b, c) == "abc"
    await c.kill()
    await eventually(lambda: corral.has_states(c="down"))
    copied = await corral.post("/api/copy", {"source": "m", "destination": "small-copy"})
    assert (copied.headers["X-Corral-Skipped"], copied.json["skipped"]) == ("c", {"c": "is down"})
    assert holders("small-copy:latest", a, b, c) == "ab"

    for name, status in (("small-copy", 200), ("small-copy", 404), ("big", 200), ("big", 404)):
        assert (await corral.request("DELETE", "/api/delete", {"name": name})).status == status


async def test_a_blob_is_streamed_to_every_backend_whatever_its_size(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b, limits={"max_body": "1KiB", "max_buffered": "1KiB"})
    blob = random.Random(1).randbytes(2**23)
    path = f"/api/blobs/{(digest := 'sha256:' + sha256(blob).hexdigest())}"

    async def chunks(content):
        for start in range(0, len(content), 2**16):
            yield content[start : start + 2**16]

    assert (await corral.post(path, chunks(blob[1:]))).status == 400
    assert (await corral.post(path, chunks(blob), {"X-Corral-Backend": "a"})).status == 201
    assert (await corral.request("HEAD", path)).status == 404
    assert [(await corral.post(path, chunks(blob))).status for _ in range(2)] == [201, 200]
    assert (await corral.request("HEAD", path)).status == 200
    created = await corral.post("/api/create", {"model": "own", "files": {"a.gguf": digest}})
    assert (lines(created)[-1], holders("own:latest", a, b)) == ({"status": "success"}, "ab")
    assert (await corral.post("/api/blobs/..", b"")).status == 400


async def test_hanging_up_cancels_a_pull_everywhere(fleet):
    a, ended = await fleet.backend(), asyncio.Event()
    corral = await fleet.corral(a)

    async def pull_for_ever(_):
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    a.answer_with(pull_for_ever)
    _, writer = await corral.start_raw("/api/pull")
    await eventually(lambda: a.log)
    writer.close()
    await eventually(ended.is_set)


async def test_one_name_with_two_digests_is_flagged(fleet):
    corral = await fleet.corral(await fleet.backend(), await fleet.backend(weights="newer"))
    (warning,) = (await corral.status())["warnings"]
    assert warning.startswith("m:latest has different digests")
