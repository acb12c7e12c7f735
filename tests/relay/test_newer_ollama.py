"""Routes, errors and counts that only some versions of Ollama have."""

import asyncio

import ollama
import pytest
from aiohttp import web

from simulator.answers import GENERATING
from simulator.spec import NEW, OLD
from simulator.wire import Refusal, cut
from tests.support.fleet import open_stream
from tests.support.waiting import eventually

FORM = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--x--\r\n'
MULTIPART = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.fixture
def versions():
    return [NEW]


def stream_with(backend, content_type, *chunks, then=None):
    async def speak(request):
        response = await open_stream(request, content_type)
        for chunk in chunks:
            await response.write(chunk)
        if then:
            await then(request)
        return response

    backend.answer_with(speak)


async def test_old_backends_that_lack_a_route_cost_no_attempt_and_are_asked_once(fleet):
    old = [await fleet.backend(version="0.13.0") for _ in range(3)]
    corral = await fleet.corral(*old, await fleet.backend(), retries={"attempts": 1})
    for _ in range(12):
        assert (await corral.chat(path="/v1/messages")).backend == "d"
    assert [len(each.bodies("/v1/messages")) for each in old] == [1, 1, 1]
    assert {reply.backend for reply in await corral.chats(8)} == {*"abcd"}
    assert await corral.metric("corral_failed_attempts_total") == 0

    old[0].spec.version = NEW

    async def a_answers():
        return (await corral.chat(path="/v1/messages")).backend == "a"

    await eventually(a_answers)


async def test_a_route_that_every_backend_lacks_gets_ollamas_404(fleet):
    corral = await fleet.corral(*await fleet.pair(version=OLD))
    for _ in range(3):
        reply = await corral.post("/v1/systemone", {"model": "m"})
        assert (reply.status, reply.body) == (404, b"404 page not found")


@pytest.mark.parametrize(
    "path", ["/v1/systemone", "/v1/responses/compact", "/v1/rerank", "/api/next"]
)
@pytest.mark.parametrize(
    "content_type", ["application/json", "text/event-stream", "application/x-ndjson"]
)
async def test_a_new_route_is_routed_by_its_model_and_passed_as_it_is(fleet, path, content_type):
    a, b = await fleet.backend("other"), await fleet.backend()
    corral = await fleet.corral(a, b, extra_routes=["/v1/rerank", "/api/next"])
    said = b'data: {"score": 1}\n\n' if "stream" in content_type else b'{"score": 1}\n'
    stream_with(b, content_type, said)
    reply = await corral.post(path, {"model": "m"})
    assert (reply.status, reply.body, reply.backend, b.log[0].path) == (200, said, "b", path)


async def test_an_unknown_route_stays_closed_and_the_log_says_how_to_open_it(fleet, caplog):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    assert ((await corral.post("/v1/next", {"model": "m"})).status, a.log) == (404, [])
    corral.core.reporter.flush()
    assert "extra_routes" in caplog.records[-1].requests[-1]["error"]


async def test_speech_streams_and_a_cut_one_is_not_passed_off_as_whole(fleet):
    a, heard = await fleet.backend(), asyncio.Event()
    corral = await fleet.corral(a)

    async def die(request):
        await heard.wait()
        cut(request)

    stream_with(a, "audio/wav", b"RIFF", then=die)
    async with corral.session.post(
        f"{corral.url}/v1/audio/speech", json={"model": "m"}
    ) as response:
        assert await response.content.readany() == b"RIFF"
        heard.set()
        with pytest.raises(Exception, match=r"not completed|reset"):
            await response.read()
    stream_with(a, "audio/wav", b"RIFF", b"\0\n")
    assert (await corral.post("/v1/audio/speech", {"model": "m"})).body == b"RIFF\0\n"


@pytest.mark.parametrize("path", ["/v1/audio/transcriptions", "/v1/audio/translations"])
async def test_a_streamed_transcription_ends_with_its_own_event(fleet, path):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    delta, done = (
        b'data: {"type": "transcript.text.%s"}\n\n' % kind for kind in (b"delta", b"done")
    )
    stream_with(a, "text/event-stream", delta, done)
    assert (await corral.post(path, FORM, MULTIPART)).body == delta + done
    stream_with(a, "text/event-stream", delta)
    assert b"cannot be continued" in (await corral.post(path, FORM, MULTIPART)).body


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [True, False])
async def test_cached_prompt_tokens_are_counted(fleet, path, stream):
    corral = await fleet.corral(await fleet.backend())
    for _ in range(2):
        await corral.chat(
            "word " * 100, path, stream=stream, stream_options={"include_usage": True}
        )
    assert await corral.metric("corral_tokens_total", kind="prompt") == 2 * 102


@pytest.mark.parametrize("stream", [True, False])
async def test_a_tool_call_that_cannot_be_parsed_is_generated_once(fleet, stream):
    backends = [await fleet.backend() for _ in range(3)]
    corral = await fleet.corral(*backends)
    for backend in backends:
        backend.refusal = Refusal(500, "XML syntax error on line 3: unexpected EOF")
    reply = await corral.chat(stream=stream)
    assert (reply.status, reply.json["error"]) == (500, str(backends[0].refusal))
    assert sum(len(each.log) for each in backends) == 1


async def test_an_unknown_error_from_one_model_leaves_the_others_alone(fleet):
    a, b = await fleet.pair("m", "n")
    corral = await fleet.corral(a, b.entry(tier=1))

    async def fail_m(request):
        is_m = (await request.json())["model"] == "m"
        return web.json_response({"error": "something new"}, status=500) if is_m else None

    a.answer_with(fail_m)
    assert {(await corral.chat()).backend for _ in range(10)} == {"b"}
    assert (len(a.log), (await corral.chat(model="n")).backend) == (3, "a")
    assert await corral.has_states(a="up")


async def test_listings_show_what_only_newer_backends_know(fleet):
    name = "n" * 96
    old, new = await fleet.backend("m", version=OLD), await fleet.backend("m", name)
    old.library.add("m", modified_at="2026-06-01T00:00:00Z")
    corral = await fleet.corral(old, new)
    listed = {each["name"]: each for each in (await corral.get("/api/tags")).json["models"]}
    assert listed["m:latest"]["capabilities"] == ["completion"]
    assert listed["m:latest"]["details"]["context_length"] == 131072
    assert (await corral.chat(model=name)).answer.is_complete


@pytest.mark.parametrize(("runner", "warns"), [("mlx", False), ("ggml", True)])
async def test_builds_for_different_engines_are_not_different_versions(fleet, runner, warns):
    a, b = await fleet.pair()
    b.library.add("m", digest="f" * 64, details={"runner": runner})
    assert bool((await (await fleet.corral(a, b)).status())["warnings"]) == warns


async def test_the_fleets_version_ignores_source_builds_and_backends_that_are_down(fleet):
    backends = [await fleet.backend(version=each) for each in ("0.0.0", "0.9.0", OLD)]
    corral = await fleet.corral(*backends)
    assert (await corral.get("/api/version")).json == {"version": "0.9.0"}
    await backends[1].kill()
    await eventually(lambda: corral.has_states(b="down"))
    assert (await corral.get("/api/version")).json == {"version": OLD}


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("path", "kind"), [("/v1/batches", None), ("/v1/messages/batches", "error")]
)
async def test_a_route_that_corral_lacks_says_what_to_use(fleet, path, kind):
    reply = await (await fleet.corral(await fleet.backend())).post(path, {})
    assert (reply.status, reply.json.get("type")) == (404, kind)
    assert "corral batch" in reply.json["error"]["message"]


@pytest.mark.virtual
@pytest.mark.parametrize("model", ["m", "alias"])
async def test_history_that_ollama_would_lose_is_asked_for(fleet, model):
    aliases = {"alias": {"target": "m", "options": {"num_ctx": 8192}}}
    corral = await fleet.corral(a := await fleet.backend(), aliases=aliases)
    reply = await corral.chat(path="/v1/responses", model=model, previous_response_id="resp_1")
    assert (reply.status, a.log) == (400, [])
    assert "send the whole history" in reply.json["error"]["message"]


async def test_ollamas_library_can_show_a_pipeline(fleet):
    pipelines = {"p": {"steps": [{"name": "only", "model": "m"}]}}
    corral = await fleet.corral(await fleet.backend(), pipelines=pipelines)
    async with ollama.AsyncClient(corral.url) as native:
        assert (await native.show("p")).capabilities == ["completion"]
