import asyncio
import time

import pytest
from aiohttp import web

from tests.support.fleet import each_generation
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual
PROBES = {"interval": "1s", "timeout": "2s"}


class Desktop:
    """A backend, and a server whose two URLs switch it on and off."""

    def __init__(self, backend, switch):
        self.backend, self.switch, self.calls, self.obeys = backend, switch, [], True
        self._tasks = set()
        switch.answer_with(self._handle)

    def entry(self, **settings):
        wake = {"url": f"{self.switch.url}/on?token=secret", "timeout": "20s"}
        sleep = {"url": f"{self.switch.url}/off", "after": "30s"}
        return self.backend.entry(wake=wake, sleep=sleep, **settings)

    async def _handle(self, request):
        self.calls.append(request.path[1:])
        if self.obeys:
            self._tasks.add(asyncio.ensure_future(self._flip(request.path == "/on")))
        return web.Response()

    async def _flip(self, is_on):
        await asyncio.sleep(5)
        await (self.backend.start() if is_on else self.backend.kill())


@pytest.fixture
def asleep(fleet):
    """Gives a Corral that has seen the desktop, which is now off."""

    async def start(*others, spec={}, **settings):  # noqa: B006
        desk = Desktop(await fleet.backend("m", "only", "embed", **spec), await fleet.backend())
        corral = await fleet.corral(desk.entry(name="desk"), *others, health=PROBES, **settings)
        await asyncio.sleep(3)
        await desk.backend.kill()
        await eventually(lambda: corral.has_states(desk="down"))
        return corral, desk

    return start


async def problems(corral):
    return {each["kind"]: each["text"] for each in (await corral.status())["problems"]}


async def test_it_is_listed_and_described_asleep_and_none_of_that_wakes_it(fleet, asleep):
    corral, desk = await asleep()
    await corral.stop()
    user = {"name": "user", "networks": ["127.0.0.1"], "models": ["only"]}
    corral = await fleet.corral(desk.entry(name="desk"), health=PROBES, clients=[user])
    assert await corral.model_names() == ["only:latest"]
    assert await corral.model_names("/api/ps") == []
    assert (await corral.post("/api/show", {"model": "only"})).json["template"]
    for path in ("/v1/models/only", "/api/version", "/readyz", "/metrics"):
        assert (await corral.get(path)).status == 200
    assert (await corral.chat(path="/v1/messages/count_tokens", model="only")).json["input_tokens"]
    assert (await corral.chat(model="m")).status == 403
    status = await corral.status()
    assert (status["backends"][0]["asleep"], status["problems"]) == (True, [])
    await asyncio.sleep(5)
    assert not desk.calls


async def test_calls_that_no_other_can_take_wake_it_once_and_wait_with_heartbeats(fleet, asleep):
    corral, desk = await asleep(await fleet.backend(), timeouts={"heartbeat": 1})
    assert (await corral.chat()).status == 200
    assert (await corral.chat(model="unknown")).status == 404
    assert not desk.calls
    vectors = corral.post("/api/embed", {"model": "embed", "input": ["a"] * 40})
    replies, vectors = await asyncio.gather(corral.chats(3, model="only"), vectors)
    assert all(each.answer.is_complete and len(each.answer.frames) > 15 for each in replies)
    assert len(vectors.json["embeddings"]) == 40
    assert desk.calls == ["on"]


@pytest.mark.parametrize(("calls", "wakes"), [(3, False), (40, True)])
async def test_a_backlog_wakes_it_only_if_it_would_outlast_the_start(fleet, asleep, calls, wakes):
    other = await fleet.backend(tokens_per_second=4)
    corral, desk = await asleep(other.entry(slots=1))
    replies = await corral.chats(calls)
    assert ("desk" in {each.backend for each in replies}, bool(desk.calls)) == (wakes, wakes)


async def test_a_prompt_that_fits_only_there_wakes_it_and_is_not_cut(fleet, asleep):
    corral, _ = await asleep(await fleet.backend(context=512), spec={"context": 8192})
    reply = await corral.chat("word " * 3000)
    assert (reply.backend, reply.headers.get("x-corral-degraded")) == ("desk", None)


@pytest.mark.parametrize(("overflow", "status"), [("refuse", 400), ("warn", 200)])
async def test_a_long_prompt_is_not_lost_when_its_machine_is_paused_while_waking(
    fleet, asleep, overflow, status
):
    small = await fleet.backend(context=512)
    corral, desk = await asleep(small, spec={"context": 8192}, context={"overflow": overflow})
    waiting = asyncio.ensure_future(corral.chat("word " * 3000))
    await eventually(lambda: desk.calls)
    await corral.post("/corral/backends/desk/pause")
    reply = await waiting
    assert reply.status == status
    assert "512" in reply.json["error"] if status == 400 else reply.headers["x-corral-degraded"]


async def test_a_long_prompt_is_not_cut_because_its_machine_does_not_wake(fleet, asleep):
    small = await fleet.backend(context=512)
    corral, desk = await asleep(small, spec={"context": 8192}, context={"overflow": "warn"})
    desk.obeys = False
    assert "did not wake" in (await corral.chat("word " * 3000)).json["error"]


async def test_a_paused_machine_is_never_woken(asleep):
    corral, desk = await asleep()
    await corral.post("/corral/backends/desk/pause")
    assert "desk is paused" in (await corral.chat()).json["error"]
    assert (await corral.post("/corral/backends/desk/wake")).status == 409
    assert not desk.calls


async def test_one_that_will_not_wake_is_a_problem_and_is_tried_less_and_less(asleep):
    corral, desk = await asleep()
    desk.obeys, began, tries = False, time.monotonic(), []
    reply = await corral.chat()
    assert time.monotonic() - began == pytest.approx(20, abs=1)
    assert reply.status == 503
    assert "desk is asleep, and did not wake within 20s (wake.timeout)" in reply.json["error"]
    assert "desk did not wake" in (await problems(corral))["wake"]
    while len(tries) < 2:
        await asyncio.sleep(10)
        if (await corral.chat()).status == 503 and len(desk.calls) > len(tries) + 1:
            tries.append(time.monotonic() - began)
    assert tries == pytest.approx([105, 250], abs=12)

    desk.obeys = True
    assert (await corral.post("/corral/backends/desk/wake")).json == {
        "name": "desk",
        "state": "down",
    }
    assert (await corral.chat()).status == 200
    assert not await problems(corral)


async def test_a_hook_that_fails_is_in_status_without_its_secret(asleep):
    corral, desk = await asleep()
    await desk.switch.kill()
    await corral.post("/corral/backends/desk/wake")
    await asyncio.sleep(1)
    assert "has a wake hook that failed" in (await problems(corral))["wake"]
    assert b"secret" not in (await corral.get("/corral/status")).body


async def test_it_sleeps_once_idle_and_a_call_that_comes_just_then_wakes_it_again(asleep):
    corral, desk = await asleep()
    await corral.chat()
    await asyncio.sleep(28)
    assert desk.calls == ["on"]
    await eventually(lambda: desk.calls == ["on", "off"], timeout=5)
    assert (await corral.chat()).answer.is_complete
    assert desk.calls == ["on", "off", "on"]


async def test_it_stays_awake_while_someone_else_uses_its_ollama(fleet, asleep):
    corral, desk = await asleep()
    await corral.chat()
    owner = fleet.client(desk.backend.url)
    for _ in range(5):
        await asyncio.sleep(20)
        await owner.chat()
    assert desk.calls == ["on"]
    await eventually(lambda: "off" in desk.calls, timeout=35)
    await asyncio.sleep(6)


async def test_it_stays_awake_during_a_copy(fleet, asleep):
    other = await fleet.backend()
    corral, desk = await asleep(other)
    await corral.chat(model="only")
    gate = other.hold()
    syncing = asyncio.ensure_future(corral.post("/corral/sync", {"models": ["only"]}))
    await asyncio.sleep(45)
    assert (desk.calls, syncing.done()) == (["on"], False)
    gate.set()
    await syncing


@pytest.mark.parametrize("why", ["its owner switched it on", "its owner paused it"])
async def test_only_a_machine_that_is_corrals_is_put_to_sleep(asleep, why):
    corral, desk = await asleep()
    if "paused" in why:
        await corral.chat()
        await corral.post("/corral/backends/desk/pause", {"for": "5s"})
    else:
        await desk.backend.start()
    await asyncio.sleep(90)
    assert "off" not in desk.calls


async def test_a_quick_restart_still_knows_whom_it_woke_and_a_failed_sleep_shows(fleet, asleep):
    corral, desk = await asleep()
    await corral.chat()
    await asyncio.sleep(2)
    await corral.stop()
    corral, desk.obeys = await fleet.corral(desk.entry(name="desk"), health=PROBES), False
    await asyncio.sleep(95)
    assert desk.calls == ["on", "off"]
    assert "still answers" in (await problems(corral))["sleep"]
    assert (await corral.chat()).status == 200


async def test_a_machine_that_is_off_at_a_restart_is_named_and_its_models_are_not_unknown(fleet):
    a, b = await fleet.backend("m", "only"), await fleet.backend()
    await (await fleet.corral(a, b)).stop()
    await a.kill()
    corral = await fleet.corral(a, b)
    reply = await corral.chat(model="only")
    assert (reply.status, reply.json["error"][-9:]) == (503, "a is down")
    assert (await corral.status())["unavailable_models"] == {"only:latest": "a is down"}
    assert await corral.model_names() == ["m:latest"]


async def test_status_says_how_to_learn_the_models_of_a_machine_never_seen_awake(fleet):
    desk = Desktop(await fleet.backend(), await fleet.backend())
    await desk.backend.kill()
    assert (
        "run `corral wake a` once" in (await problems(await fleet.corral(desk.entry())))["unseen"]
    )


async def test_calls_that_wait_for_it_keep_within_the_queues_limit(asleep):
    corral, _ = await asleep(queue={"max_requests": 2})
    assert sorted(each.status for each in await corral.chats(3)) == [200, 200, 503]


async def test_a_call_stops_waiting_for_a_machine_that_is_paused_as_it_wakes(asleep):
    corral, desk = await asleep(queue={"outage_grace": 0})
    desk.obeys, began, chat = False, time.monotonic(), asyncio.ensure_future(corral.chat())
    await eventually(lambda: desk.calls)
    assert "desk is waking" in (await corral.post("/corral/restart")).json["error"]
    await corral.post("/corral/backends/desk/pause")
    assert "desk is paused" in (await chat).json["error"]
    assert time.monotonic() - began < 6


async def test_a_machine_that_is_going_to_sleep_is_described_from_memory(asleep):
    corral, desk = await asleep()
    await corral.chat()
    await eventually(lambda: "off" in desk.calls, timeout=40)
    assert (await corral.post("/api/show", {"model": "only"})).json["template"]
    await asyncio.sleep(6)


async def test_a_call_on_a_machine_that_falls_silent_wakes_another(fleet, asleep):
    other = await fleet.backend(host="127.0.0.2", tokens_per_second=1)
    corral, _ = await asleep(other)
    chat = asyncio.ensure_future(corral.chat(stream=False))
    await eventually(lambda: other.in_flight)
    (network := asyncio.get_running_loop().network).unplug(other.host)
    assert (await chat).backend == "desk"
    network.restore(other.host)


async def test_a_silent_machine_is_woken_by_the_first_call_after_a_restart(fleet):
    desk = Desktop(await fleet.backend(host="127.0.0.2"), await fleet.backend())
    await (await fleet.corral(desk.entry())).stop()
    (network := asyncio.get_running_loop().network).unplug("127.0.0.2")
    desk.obeys, corral = False, await fleet.corral(desk.entry(), health=PROBES, settle=False)
    chat = asyncio.ensure_future(corral.chat())
    await eventually(lambda: desk.calls)
    network.restore("127.0.0.2")
    assert (await chat).status == 200


@each_generation
async def test_heartbeats_refuse_no_prompt_that_fits_on_a_sleeping_machine(fleet, asleep):
    settings = {"timeouts": {"heartbeat": 1}, "context": {"overflow": "refuse"}}
    corral, desk = await asleep(
        await fleet.backend(context=512), spec={"context": 8192}, **settings
    )
    await corral.chat()  # so that the small one has the model loaded
    await asyncio.sleep(3)
    history = [{"role": "user", "content": each} for each in ("word " * 3000, "so?")]
    reply = await corral.chat(path="/v1/messages", messages=history)
    assert (reply.answer.is_complete, desk.calls) == (True, ["on"])


async def test_a_backlog_that_cannot_fit_there_does_not_wake_it(fleet):
    large = await fleet.backend(context=8192, tokens_per_second=4)
    desk = Desktop(await fleet.backend(context=512), await fleet.backend())
    corral = await fleet.corral(desk.entry(name="desk"), large.entry(slots=1), health=PROBES)
    for name in ("desk", large.name):
        await corral.chat(headers={"X-Corral-Backend": name})
    await asyncio.sleep(3)
    await desk.backend.kill()
    await eventually(lambda: corral.has_states(desk="down"))
    replies = await asyncio.gather(*(corral.chat(f"{n} " + "word " * 1500) for n in range(30)))
    assert ({each.backend for each in replies}, desk.calls) == ({large.name}, [])


async def test_a_model_seen_only_while_paused_can_be_shown(fleet):
    """`ollama run` begins with a show, and stops if that fails."""
    desk = Desktop(await fleet.backend("only"), await fleet.backend())
    await desk.backend.kill()
    corral = await fleet.corral(desk.entry(name="desk"), health=PROBES)
    await corral.post("/corral/backends/desk/pause", {"for": "1m"})
    await desk.backend.start()
    await asyncio.sleep(30)
    await desk.backend.kill()
    await asyncio.sleep(40)
    assert (await corral.post("/api/show", {"model": "only"})).status == 200


async def test_the_command_wakes_a_silent_machine_that_was_only_just_added(fleet):
    desk = Desktop(await fleet.backend(host="127.0.0.2"), await fleet.backend())
    asyncio.get_running_loop().network.unplug("127.0.0.2")
    desk.obeys = False
    corral = await fleet.corral(desk.entry(name="desk"), settle=False, health=PROBES)
    assert (await corral.post("/corral/backends/desk/wake")).json["state"] == "down"
    await eventually(lambda: desk.calls == ["on"])


async def test_the_command_does_not_wake_a_drained_machine(asleep):
    corral, desk = await asleep()
    await corral.post("/corral/backends/desk/drain")
    assert "undrain it first" in (await corral.post("/corral/backends/desk/wake")).json["error"]
    await asyncio.sleep(5)
    assert not desk.calls


async def test_one_that_was_paused_as_it_was_being_woken_is_left_on(asleep):
    corral, desk = await asleep()
    desk.obeys = False
    await corral.post("/corral/backends/desk/wake")
    await corral.post("/corral/backends/desk/pause", {"for": "5s"})
    await asyncio.sleep(8)
    await desk.backend.start()
    await asyncio.sleep(60)
    assert desk.calls == ["on"]


@pytest.mark.parametrize("is_silent", [False, True])
async def test_the_command_wakes_a_machine_that_went_to_sleep_since_the_last_probe(
    fleet, is_silent
):
    desk = Desktop(await fleet.backend(host="127.0.0.2"), await fleet.backend())
    desk.obeys, corral = False, await fleet.corral(desk.entry(), health={})
    assert (await corral.post("/corral/backends/a/wake")).json["state"] == "up"
    if is_silent:
        asyncio.get_running_loop().network.unplug("127.0.0.2")
    else:
        await desk.backend.kill()
    assert (await corral.post("/corral/backends/a/wake")).json["state"] == "down"
    await eventually(lambda: desk.calls == ["on"])
