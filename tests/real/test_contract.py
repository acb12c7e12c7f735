"""One suite for real Ollama, the simulator, and Corral in front of each."""

import time

import pytest

from simulator.answers import CHATTING, GENERATING, body_for

GREEDY = {"options": {"temperature": 0}}


@pytest.fixture(params=["real", "simulated", "corral-on-real", "corral-on-simulated"])
def url_of_real(request):
    is_real = request.param.endswith("real")
    return request.param, request.getfixturevalue("_real_servers")[
        1
    ].start().url if is_real else None


@pytest.fixture
async def ollama(url_of_real, fleet):
    kind, url = url_of_real
    url = url or (await fleet.backend("smol", "mini-embed", tokens_per_second=200)).url
    return await fleet.corral(url) if kind.startswith("corral") else fleet.client(url)


async def test_root_and_version(ollama):
    assert (await ollama.get("/")).body == b"Ollama is running"
    assert (await ollama.request("HEAD", "/")).status == 200
    assert len((await ollama.get("/api/version")).json["version"].split(".")) == 3
    assert (await ollama.get("/api/nope")).body == b"404 page not found"
    assert (await ollama.get("/api/chat")).status == 405


async def test_listings(ollama):
    tags = {each["name"]: each for each in (await ollama.get("/api/tags")).json["models"]}
    assert set(tags) == {"smol:latest", "mini-embed:latest"}
    assert set(tags["smol:latest"]) >= {"model", "modified_at", "size", "digest", "details"}
    assert len(tags["smol:latest"]["digest"]) == 64
    data = (await ollama.get("/v1/models")).json["data"]
    assert {(each["id"], each["owned_by"]) for each in data} == {(name, "library") for name in tags}
    assert (await ollama.get("/v1/models/smol")).json["id"] == "smol"
    shown = await ollama.post("/api/show", {"model": "", "name": "mini-embed"})
    assert shown.json["capabilities"] == ["embedding"]


@pytest.mark.parametrize("path", GENERATING)
async def test_answers_end_as_their_dialect_does(ollama, path):
    for stream in (True, False):
        reply = await ollama.chat("Count to ten", path, model="smol", limit=3, stream=stream)
        streamed_as = "application/x-ndjson" if path.startswith("/api") else "text/event-stream"
        assert reply.headers["content-type"].startswith(
            streamed_as if stream else "application/json"
        )
        assert reply.answer.is_complete
        assert reply.answer.text


async def test_only_native_routes_stream_by_default_and_report_durations(ollama):
    for path, frames in (("/api/chat", 4), ("/v1/chat/completions", 1)):
        body = body_for(path, "Count to ten", "smol", None, 3, **GREEDY)
        assert len((answer := (await ollama.post(path, body)).answer).frames) == frames
        assert ("eval_duration" in answer.frames[-1]) == (path == "/api/chat")


async def test_final_frame_counts(ollama):
    last = (await ollama.chat("Count to ten", model="smol", limit=3, **GREEDY)).answer.frames[-1]
    assert (last["eval_count"], last["done_reason"]) == (3, "length")
    assert last["total_duration"] >= last["eval_duration"] + last["prompt_eval_duration"]


async def test_embeddings(ollama):
    body = {"model": "mini-embed", "input": ["one", "two"], "prompt": "one"}
    native = (await ollama.post("/api/embed", body)).json["embeddings"]
    openai = (await ollama.post("/v1/embeddings", body)).json["data"]
    assert native[0] != native[1]
    assert openai[1]["embedding"] == pytest.approx(native[1], abs=1e-4)
    assert len((await ollama.post("/api/embeddings", body)).json["embedding"]) == len(native[0])


async def test_load_reload_and_unload(ollama):
    async def contexts():
        models = (await ollama.get("/api/ps")).json["models"]
        return [each["context_length"] for each in models if each["name"] == "smol:latest"]

    loaded = await ollama.post("/api/generate", {"model": "smol", "options": {"num_ctx": 2048}})
    assert (loaded.json["done_reason"], await contexts()) == ("load", [2048])
    await ollama.post("/api/chat", {"model": "smol"})
    assert await contexts() == [4096]
    unloaded = await ollama.post("/api/generate", {"model": "smol", "keep_alive": "0s"})
    assert unloaded.json["done_reason"] == "unload"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/api/chat", b'{"MODEL": "SMOL:LATEST"}', 200),
        ("/api/chat", b'{"mod\\u0065l": " library/smol "}', 200),
        ("/api/chat", b'{"model": "nope", "Model": "smol:local", "model": null} junk', 200),
        ("/api/chat", b'{"model": "smol", "x": "\xff", "y": 1e999}', 200),
        ("/api/chat", b'{"model": "smol", "model": "nope"}', 404),
        ("/api/chat", b'{"model":', 400),
        ("/api/chat", b'\xef\xbb\xbf{"model": "smol"}', 400),
        ("/api/chat", b"[]", 400),
        ("/api/chat", b"", 400),
        ("/api/chat", b"{}", 400),
        ("/api/generate", b"{}", 404),
        ("/api/embed", b'{"model": "nope"}', 404),
        ("/api/show", b'{"model": "nope"}', 404),
        ("/api/chat", b'{"model": "mini-embed", "messages": [{"content": "x"}]}', 400),
        ("/api/chat", b'{"model": "smol", "options": {"num_ctx": "x"}}', 500),
    ],
)
async def test_odd_bodies(ollama, path, body, status):
    reply = await ollama.post(path, body)
    assert (reply.status, "error" in reply.json) == (status, status != 200)


async def test_each_dialect_has_its_own_error(ollama):
    message = "model 'nope' not found"
    assert (await ollama.chat(model="nope")).json == {"error": message}
    assert (await ollama.chat(path="/v1/chat/completions", model="nope")).json == {
        "error": {"message": message, "type": "not_found_error", "param": None, "code": None}
    }
    anthropic = (await ollama.chat(path="/v1/messages", model="nope")).json
    assert anthropic["error"] == {"type": "not_found_error", "message": message}
    assert set(anthropic) == {"type", "error", "request_id"}


@pytest.mark.parametrize("path", CHATTING)
async def test_a_rendered_prompt_generates_the_same_answer_raw(ollama, path):
    fields = {"model": "smol", "stream": False, "limit": 3, "temperature": 0, **GREEDY}
    plain = await ollama.chat("Count to ten", path, **fields)
    rendered = await ollama.chat("Count to ten", path, _debug_render_only=True, **fields)
    prompt = rendered.json["_debug_info"]["rendered_template"]
    raw = await ollama.chat(prompt, "/api/generate", raw=True, think=False, **fields)
    assert raw.answer.text == plain.answer.text


async def test_one_slot_serves_one_request_at_a_time(ollama):
    began = time.monotonic()
    replies = await ollama.chats(3, model="smol", limit=12, **GREEDY)
    generating = sum(reply.answer.frames[-1]["eval_duration"] for reply in replies) / 1e9
    assert time.monotonic() - began >= generating
