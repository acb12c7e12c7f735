"""Prompts on either side of the limit, on real servers whose contexts differ."""

import asyncio

import pytest

from simulator.answers import GENERATING, body_for
from simulator.real import RealOllama
from tests.support.real import ollama_with_models

SMALL, LARGE = 96, 192
PATIENT = {"interval": "200ms", "timeout": "10s"}
REFUSE = {"X-Corral-Overflow": "refuse"}
TEXTS = {
    "english": "The fleet answers as one server, and no request is lost. ",
    "chinese": "每台机器的上下文长度都不一样。",
    "code": "if (x[i] >= 0x1F) { y += f(x[i], 42); }\n",
}
TOOL = {"name": "weather", "description": "Tells it", "parameters": {"type": "object"}}
TOOLS = {
    "/api/chat": {"type": "function", "function": TOOL},
    "/v1/chat/completions": {"type": "function", "function": TOOL},
    "/v1/responses": {"type": "function"} | TOOL,
    "/v1/messages": TOOL | {"input_schema": TOOL["parameters"]},
}
WITH_TOOLS = (
    "{{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n"
    "{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    binary, started = ollama_with_models(), []
    for context in (SMALL, LARGE):
        server = RealOllama(binary, tmp_path_factory.mktemp("ollama"))
        server.variables["OLLAMA_CONTEXT_LENGTH"] = str(context)
        started.append(server.stock(smol="smol", mini_embed="mini-embed").start())
    yield started
    for server in started:
        server.kill()


@pytest.fixture
async def corral(fleet, servers):
    """It knows nothing of either, and prefers the small one."""
    small, large = ({"name": n, "url": e.url} for n, e in zip("ab", servers, strict=True))
    return await fleet.corral(small, large | {"tier": 1}, health=PATIENT)


def prompt_tokens(reply):
    for frame in reversed(reply.answer.frames):
        usage = frame.get("response", frame) if "type" in frame else frame
        usage = usage.get("usage", usage)
        for name in ("prompt_eval_count", "prompt_tokens", "input_tokens"):
            if usage.get(name):
                return usage[name]
    raise AssertionError(reply.body)


async def either_side(ask, unit, limit):
    """Texts of two tokens under the limit and two over, as the server itself counts them."""
    one, two = [prompt_tokens(await ask(unit * count)) for count in (1, 2)]
    text = unit * ((limit - 2 - one) // (two - one)) + "a"
    missing = limit - 2 - prompt_tokens(await ask(text))
    return text + " a" * missing, text + " a" * (missing + 4)


@pytest.mark.parametrize("language", [*TEXTS, "tools"])
async def test_a_few_tokens_either_side(fleet, servers, corral, language):
    for server in servers if language == "tools" else ():
        await fleet.client(server.url).chat(model="smol", limit=1)  # the two then share a process
        made = {"model": "tools", "from": "smol", "template": WITH_TOOLS, "stream": False}
        await fleet.client(server.url).post("/api/create", made)

    async def ask(client, path, text, stream=False, headers=None):
        model, tools = ("tools", {"tools": [TOOLS[path]]}) if language == "tools" else ("smol", {})
        counts = {"stream_options": {"include_usage": True}}
        return await client.post(
            path, body_for(path, text, model, stream, 1, **tools, **counts), headers
        )

    direct = fleet.client(servers[1].url)
    for path in TOOLS if language == "tools" else GENERATING:
        unit = TEXTS.get(language, TEXTS["english"])
        under, over = await either_side(
            lambda text, path=path: ask(direct, path, text), unit, LARGE
        )
        for stream in (False, True):
            fits = await ask(corral, path, under, stream)
            assert (fits.backend, prompt_tokens(fits)) == ("b", LARGE - 2), path
            assert "x-corral-degraded" not in fits.headers
            refused = await ask(corral, path, over, stream, REFUSE)
            assert refused.status == 400
            assert f"> {LARGE} maximum" in refused.answer.error
    for stream in (False, True):
        cut = await ask(corral, path, over, stream)
        assert (cut.backend, cut.headers["x-corral-degraded"]) == ("b", "truncated")


@pytest.mark.parametrize("path", [*TOOLS])
async def test_a_document_that_would_be_dropped(corral, path):
    said = zip(("user", "assistant", "user"), (TEXTS["english"] * 30, "ok", "Why?"), strict=True)
    messages = [{"role": role, "content": text} for role, text in said]
    field = "input" if path == "/v1/responses" else "messages"
    reply = await corral.chat(path=path, model="smol", limit=1, **{field: messages})
    assert reply.headers["x-corral-degraded"] == "truncated"


@pytest.mark.parametrize("path", ["/api/embed", "/v1/embeddings", "/api/embeddings"])
async def test_vectors(fleet, servers, corral, path):
    def ask(client, words, headers=None):
        text = "sea " * words
        return client.post(path, {"model": "mini-embed", "input": text, "prompt": text}, headers)

    fits, direct = await ask(corral, LARGE - 4), await ask(fleet.client(servers[1].url), LARGE - 4)
    timeless = {name: value for name, value in direct.json.items() if "duration" not in name}
    assert (fits.backend, fits.json | timeless) == ("b", fits.json)
    assert "x-corral-degraded" not in fits.headers
    assert (await ask(corral, LARGE + 2, REFUSE)).status == 400
    cut = await ask(corral, LARGE + 2)
    assert cut.status != 200 or cut.headers["x-corral-degraded"] == "truncated"


async def test_a_cut_stream_is_not_finished_from_part_of_its_prompt(fleet, servers):
    small, large = ({"name": n, "url": e.url} for n, e in zip("ab", servers, strict=True))
    corral = await fleet.corral(small, large, health=PATIENT, queue={"outage_grace": 0})
    history = [{"role": "user", "content": e} for e in (TEXTS["english"] * 8, "Tell a long story.")]
    try:
        async with corral.stream(model="smol", messages=history, limit=60) as stream:
            await stream.content.readline()
            servers[1].kill()
            assert b'"error":"the answer was cut' in (await stream.read()).splitlines()[-1]
    finally:
        await asyncio.to_thread(servers[1].start)


async def test_llama_cpp_with_its_default_slots(fleet, llama_cpp):
    server = await llama_cpp("smol", "--parallel", "-1", "--ctx-size", "512")
    corral = await fleet.corral({"url": server.url}, health=PATIENT)
    assert (await corral.chat(model="smol", limit=1, options={"num_ctx": 8192})).status == 200
    texts = [f"{number}. {TEXTS['english'] * 17} Tell a story." for number in range(4)]
    replies = await asyncio.gather(*(corral.chat(e, model="smol", limit=30) for e in texts))
    assert [each.answer.is_complete for each in replies] == [True] * 4
    assert corral.core.pool.holders["smol:latest"][0].context.is_shared

    async def count(text):
        body = body_for("/v1/messages", text, "smol", None)
        return (await corral.post("/v1/messages/count_tokens", body)).json["input_tokens"]

    assert await count(texts[0]) == prompt_tokens(replies[0])
    for unit in TEXTS.values():
        text = unit * 8 + "a"
        text += " a" * (510 - await count(text))
        for path in TOOLS:
            refused = await corral.chat(text + " a" * 4, path, model="smol", limit=1)
            assert refused.answer.error.startswith("prompt is too long: 514 tokens > 512"), path
    for path in TOOLS:
        assert (await corral.chat(text, path, model="smol", limit=1)).answer.is_complete, path
