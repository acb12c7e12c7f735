import asyncio
from base64 import b64encode
from collections import Counter

import pytest
import zstandard
from aiohttp import web

from simulator.answers import GENERATING
from simulator.language import answer_to
from simulator.spec import OLD
from tests.support.waiting import eventually


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [True, False])
async def test_each_route_goes_to_a_holder(fleet, path, stream):
    corral = await fleet.corral(await fleet.backend("other"), await fleet.backend("m"))
    reply = await corral.chat("hi", path, model="Library/M", stream=stream)
    assert (reply.backend, reply.answer.text) == ("b", answer_to("hi"))
    assert reply.headers["server-timing"].startswith("queue;dur=")
    assert await corral.metric("corral_requests_total", model="m:latest", outcome="ok") == 1


async def test_the_original_bytes_go_upstream_without_the_clients_secrets(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a)

    async def echo(request):
        headers = {"Set-Cookie": "id=1", "X-Extra": "kept", "Access-Control-Allow-Origin": "*"}
        return web.Response(body=await request.read(), headers=headers)

    a.answer_with(echo)
    form = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--x--\r\n'
    secrets = {"Authorization": "Bearer k", "X-Api-Key": "k", "Cookie": "k", "Origin": "app://x"}
    for path, body, headers in [
        ("/api/chat?q=%2F%41", b'{ "MODEL":"m", "x": 1e999, "y": "\xff"} junk', {}),
        ("/v1/responses", zstandard.compress(b'{"model": "m"}'), {"Content-Encoding": "zstd"}),
        ("/v1/audio/transcriptions", form, {"Content-Type": "multipart/form-data; boundary=x"}),
        ("/v1/images/generations", b'{"model": "m", "prompt": "%s"}' % (b"x" * 2**21), {}),
    ]:
        reply = await corral.post(path, body, headers | secrets | {"User-Agent": "Copilot"})
        received = a.log[-1]
        assert received.headers["Content-Length"] == str(len(body))
        assert (received.path, received.body, reply.body) == (path, body, body)
        assert received.headers["User-Agent"] == "Copilot"
        assert received.headers["Host"] == a.url.removeprefix("http://")
        assert not any(name in received.headers for name in secrets)
        assert reply.headers["X-Extra"] == "kept"
        assert "Set-Cookie" not in reply.headers
        assert reply.headers.getall("Access-Control-Allow-Origin") == ["app://x"]
        assert len(reply.headers.getall("Date")) == 1


async def test_a_sub_path_and_credentials_reach_the_backend_and_show_nowhere(fleet, caplog):
    a, seen = await fleet.backend(), set()

    async def behind_a_prefix(request):
        seen.add((request.path, request.headers.get("Authorization")))
        return web.json_response({"version": "0.24.0", "models": [{"name": "m"}]})

    a.intercept = behind_a_prefix
    corral = await fleet.corral(a.url.replace("//", "//u:p%40ss@") + "/ollama/")
    assert (await corral.chat()).status == 200
    basic = "Basic " + b64encode(b"u:p@ss").decode()
    assert seen == {(f"/ollama/api/{path}", basic) for path in ("version", "tags", "ps", "chat")}
    await a.kill()
    shown = [(await corral.chat()).body, (await corral.get("/corral/status")).body]
    shown += [(await corral.get("/metrics")).body, caplog.text.encode()]
    assert not any(part in text for text in shown for part in (b"p%40ss", b"p@ss", b"dTpwQHNz"))


async def test_http_proxy_in_the_environment_is_ignored(fleet, monkeypatch):
    a, proxy = await fleet.pair()
    proxy.freeze()
    monkeypatch.delenv("NO_PROXY", raising=False)
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    assert (await (await fleet.corral(a)).chat()).answer.is_complete


@pytest.mark.virtual
async def test_a_third_job_waits_in_the_proxy_and_starts_on_the_backend_that_frees_first(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a.entry(slots=1), b.entry(slots=1))
    slow, quick = a.hold(), b.hold()
    jobs = asyncio.ensure_future(corral.chats(3))
    await eventually(lambda: corral.core.scheduler.queued == 1)
    assert await corral.metric("corral_queued_requests") == 1
    quick.set()
    await eventually(lambda: b.served == 2)
    slow.set()
    assert Counter(reply.backend for reply in await jobs) == {"a": 1, "b": 2}


@pytest.mark.virtual
async def test_weighted_shares_are_exact(fleet):
    a, b = await fleet.backend(tokens_per_second=5000), await fleet.backend()
    entries = a.entry(weight=0.6), b.entry(weight=0.4)
    corral = await fleet.corral(*entries, routing={"strategy": "weighted"})
    assert Counter(reply.backend for reply in await corral.chats(500)) == {"a": 300, "b": 200}


@pytest.mark.virtual
async def test_alternating_context_sizes_cause_no_reloads(fleet):
    a, b = await fleet.pair()
    for backend, size in ((a, 4096), (b, 32768)):
        await fleet.client(backend.url).chat(options={"num_ctx": size})
    corral = await fleet.corral(a, b)
    await corral.get("/api/ps")
    for size in (32768, 4096) * 4:
        await corral.chat(options={"num_ctx": size})
    assert (a.inference.machine.loads, b.inference.machine.loads) == (1, 1)


async def test_labels_pins_and_globs(fleet):
    a, b = await fleet.pair("m", "big:70b", "unwanted")
    corral = await fleet.corral(
        a.entry(models=["m"]), b.entry(labels=["gpu"], models=["m", "*:70b"])
    )
    assert {r.backend for r in await corral.chats(6, model="big:70b")} == {"b"}
    assert {r.backend for r in await corral.chats(6, headers={"X-Corral-Labels": "gpu"})} == {"b"}
    assert {r.backend for r in await corral.chats(6, headers={"X-Corral-Backend": "a"})} == {"a"}
    assert "`models` setting" in (await corral.chat(model="unwanted")).json["error"]
    for name, status, cause in [
        ("Labels", 404, "with the labels x"),
        ("Backend", 400, "there are a, b"),
        ("Priority", 400, "high, normal or low"),
        ("Timeout", 400, "such as 30s"),
    ]:
        reply = await corral.chat(headers={f"X-Corral-{name}": "x"})
        assert reply.status == status
        assert cause in reply.json["error"]


@pytest.mark.virtual
async def test_a_full_queue_a_queue_timeout_and_a_deadline(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(slots=1), queue={"max_requests": 1})
    gate, accepted = a.hold(), [asyncio.create_task(corral.chat())]
    await eventually(lambda: a.log)
    late = await corral.chat(headers={"X-Corral-Timeout": "50ms"})
    assert (late.status, "X-Corral-Timeout" in late.json["error"]) == (504, True)

    accepted.append(asyncio.create_task(corral.chat()))
    await eventually(lambda: corral.core.scheduler.queued)
    full = await corral.chat(path="/v1/messages")
    assert (full.status, full.json["error"]["type"]) == (503, "overloaded_error")
    assert full.headers["Retry-After"]
    assert full.headers["X-Corral-Error"] == "queue_full"
    assert (await corral.get("/v1/models/m")).status == 200, "look-ups never queue"

    impatient = await fleet.corral(a.entry(slots=1), queue={"timeout": "50ms"})
    accepted.append(asyncio.create_task(impatient.chat()))
    await eventually(lambda: len(a.log) == 2)
    timed_out = await impatient.chat()
    assert (timed_out.status, "queue.timeout" in timed_out.json["error"]) == (504, True)
    gate.set()
    assert all(reply.answer.is_complete for reply in await asyncio.gather(*accepted))


@pytest.mark.virtual
async def test_the_priority_header_orders_the_queue(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(slots=1))
    gate, calls = a.hold(), []
    for priority in ("normal", "low", "normal", "HIGH"):
        chat = corral.chat(priority, headers={"X-Corral-Priority": priority})
        calls.append(asyncio.create_task(chat))
        await eventually(lambda: len(a.log) + corral.core.scheduler.queued == len(calls))
    gate.set()
    await asyncio.gather(*calls)
    assert [each["messages"][0]["content"] for each in a.bodies()][1:] == ["HIGH", "normal", "low"]


@pytest.mark.parametrize("versions", [[OLD]])
@pytest.mark.virtual
async def test_a_probe_finds_the_slots_behind_replies_with_no_timings(fleet):
    a = await fleet.backend(slots=3, tokens_per_second=100, answer_tokens=20)
    corral = await fleet.corral(a)
    await corral.chats(9, path="/v1/chat/completions", stream=False, limit=5)
    (model,) = (await corral.status())["backends"][0]["models"]
    assert (model["slots"], model["slots_source"]) == (3, "learned")


@pytest.mark.parametrize("versions", [[OLD]])
@pytest.mark.virtual
async def test_status_says_to_set_slots_when_they_cannot_be_told(fleet):
    a = await fleet.backend(slots=3, tokens_per_second=200)
    corral = await fleet.corral(a)

    async def without_timings(_):
        return web.json_response({"done": True})

    a.answer_with(without_timings, "/api/generate")
    await corral.chats(9, path="/v1/chat/completions", stream=False)
    (warning,) = (await corral.status())["warnings"]
    assert "set its `slots`" in warning
