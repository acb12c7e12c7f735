"""What the simulated Ollama 0.33 does differently from 0.24 and 0.40, as a real one was seen to."""

import json

import pytest

from simulator.inference import Sabotage
from simulator.spec import MIDDLE

pytestmark = pytest.mark.virtual
HI = {"role": "user", "content": "Hi"}


@pytest.fixture
async def server(fleet):
    return await fleet.backend("m", "jinja", "text", version=MIDDLE, context=256)


@pytest.fixture
async def client(fleet, server):
    return fleet.client(server.url)


async def test_llama_servers_errors_come_as_json_inside_the_message(client):
    for fields in (
        {"model": "jinja", "messages": [HI, {"role": "system", "content": "Be brief."}]},
        {"model": "text", "messages": [HI | {"images": ["AAAA"]}]},
        {"text": "word " * 300, "truncate": False},
    ):
        reply = await client.chat(**fields)
        assert reply.status == json.loads(reply.json["error"])["error"]["code"] == 400


async def test_other_errors(client):
    assert (await client.post("/api/embed", {"model": "m", "input": "a"})).status == 501
    missing = await client.post("/api/show", {"model": "nope"})
    assert missing.json == {"error": "model 'nope:latest' not found"}


async def test_a_jinja_template_leaves_a_trailing_message_open(client):
    messages = [HI, {"role": "assistant", "content": "Hello, I"}]
    reply = await client.chat(model="jinja", messages=messages, _debug_render_only=True)
    assert reply.json["_debug_info"]["rendered_template"].endswith("Hello, I")


async def test_a_long_message_is_cut_to_half_and_no_cached_tokens_are_reported(client):
    last = (await client.chat("word " * 700)).answer.frames[-1]
    assert (last["prompt_eval_count"], "prompt_eval_cached_count" in last) == (128, False)


async def test_an_openai_stream_gives_the_role_once_and_no_timings(client):
    asked = {"limit": 2, "stream_options": {"include_usage": True}}
    *chunks, counts = (await client.chat(path="/v1/chat/completions", **asked)).answer.frames
    assert [[*each["choices"][0]["delta"]] for each in chunks] == [
        ["role", "content"],
        ["content"],
        [],
    ]
    assert "timings" not in counts


async def test_a_crash_has_the_older_words_or_none(client, server):
    server.inference.sabotage = Sabotage("crash", 2, times=3)
    assert (await client.chat()).answer.error.endswith("running the model: unexpected EOF")
    assert (await client.chat(path="/v1/chat/completions")).answer.frames[-1]["model"] == ""
    assert (await client.chat(path="/v1/responses")).answer.frames[-1]["type"].endswith("delta")
