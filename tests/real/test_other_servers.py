"""Real clients on a real llama.cpp server, taken as itself and as any OpenAI-compatible one."""

import asyncio
import json

import anthropic
import ollama
import openai
import pytest

from simulator.answers import Answer
from tests.support.real import ollama_cli
from tests.support.waiting import eventually

QUESTION = [{"role": "user", "content": "Count to ten"}]
STORY = "Write a very long story about a dragon."
GREEDY = {"num_predict": 5, "temperature": 0}
PATIENT = {"interval": "200ms", "timeout": "5s"}

both_kinds = pytest.mark.parametrize("kind", ["auto", "openai"])


def entry(name, server, **settings):
    return {"name": name, "url": server.url} | settings


@both_kinds
async def test_every_client_works_beside_a_real_ollama(fleet, real, llama_cpp, kind):
    talker, embedder = await llama_cpp(), await llama_cpp("mini-embed", "--embeddings")
    corral = await fleet.corral(
        entry("a", real["a"]),
        entry("talker", talker, kind=kind, rename={"smol": "tiny"}),
        entry("embedder", embedder, kind=kind),
        health=PATIENT,
    )
    found = "llama.cpp" if kind == "auto" else kind
    assert [each["kind"] for each in (await corral.status())["backends"]] == [
        "ollama",
        *[found] * 2,
    ]

    async def cli(*arguments):
        done = await ollama_cli(corral.url, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    names = ["mini-embed:latest", "only-a:latest", "smol:latest", "tiny:latest"]
    assert sorted(row.split()[0] for row in (await cli("list")).splitlines()[1:]) == names
    assert "completion" in await cli("show", "tiny")
    assert "tiny:latest" in await cli("ps")
    assert (await cli("run", "tiny", "Say only the word yes.")).strip()
    assert (await cli("run", "mini-embed", "hello")).count(",") == 383

    client = ollama.AsyncClient(corral.url)
    assert sorted(each.model for each in (await client.list()).models) == names
    assert "embedding" in (await client.show("mini-embed")).capabilities
    whole = await client.chat("tiny", QUESTION, options=GREEDY)
    parts = [p async for p in await client.chat("tiny", QUESTION, options=GREEDY, stream=True)]
    assert [part.done for part in parts] == [False] * 5 + [True]
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert (whole.model, whole.eval_count, whole.done_reason) == ("tiny", 5, "length")
    assert whole.prompt_eval_count > 10
    assert whole.total_duration > whole.eval_duration > 0
    assert (await client.generate("tiny", "1, 2, 3,", raw=True, options=GREEDY)).response[
        :2
    ] == " 4"
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    formatted = await client.generate("tiny", "Yes?", format=schema, options={"temperature": 0})
    assert isinstance(json.loads(formatted.response)["ok"], bool)
    embedded = await client.embed("mini-embed", ["This is an example sentence", "b"])
    assert [round(x, 2) for x in embedded.embeddings[0][:3]] == [0.07, 0.06, 0.05]  # as on Ollama
    with pytest.raises(ollama.ResponseError, match="context") as refused:
        await client.generate("tiny", "word " * 3000)
    assert refused.value.status_code == 400
    await client.close()

    asked = {"model": "tiny", "messages": QUESTION, "max_tokens": 5}
    async with openai.AsyncOpenAI(base_url=f"{corral.url}/v1", api_key="unused") as client:
        assert sorted([model.id async for model in client.models.list()]) == names
        assert (await client.models.retrieve("tiny")).id == "tiny:latest"
        reply = await client.chat.completions.create(**asked, temperature=0)
        assert reply.choices[0].message.content == whole.message.content
        stream = await client.chat.completions.create(**asked, temperature=0, stream=True)
        pieces = [chunk.choices[0].delta.content or "" async for chunk in stream]
        assert "".join(pieces) == whole.message.content
        response = await client.responses.create(model="tiny", input="Hi", max_output_tokens=5)
        assert response.output_text
        vectors = await client.embeddings.create(model="mini-embed", input=["a", "b"])
        assert [len(each.embedding) for each in vectors.data] == [384, 384]

    async with anthropic.AsyncAnthropic(base_url=corral.url, api_key="unused") as client:
        assert (await client.messages.create(**asked)).content[0].text
        async with client.messages.stream(**asked) as stream:
            text = "".join([piece async for piece in stream.text_stream])
            assert (await stream.get_final_message()).content[0].text == text != ""

    assert await corral.metric("corral_failed_attempts_total") == 0
    usage = (await corral.get("/corral/usage?by=backend")).json["usage"]
    assert [row["backend"] for row in usage if row["completion_tokens"]] == ["talker"]
    assert not any(row.get("estimated_tokens") for row in usage)


@both_kinds
async def test_killing_either_kind_fails_no_request(fleet, real, llama_cpp, kind):
    servers = {"a": real["a"], "box": await llama_cpp()}
    corral = await fleet.corral(
        entry("a", real["a"], slots=1), entry("box", servers["box"], kind=kind), health=PATIENT
    )
    for doomed, survivor in [("box", "a"), ("a", "box")]:
        chats = asyncio.create_task(corral.chats(6, model="smol", limit=8, stream=False))
        await eventually(lambda doomed=doomed: corral.core.pool.backends[doomed].leases)
        servers[doomed].kill()
        replies = await chats
        assert all(reply.answer.is_complete for reply in replies)
        assert survivor in {reply.backend for reply in replies}
        await asyncio.to_thread(servers[doomed].start)
        await eventually(lambda: corral.has_states(a="up", box="up"))


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions", "/v1/messages"])
async def test_a_cut_answer_continues_on_the_same_weights(fleet, real, llama_cpp, path):
    servers = {"x": await llama_cpp(), "y": await llama_cpp()}
    entries = [entry(name, server) for name, server in servers.items()]
    corral = await fleet.corral(*entries, entry("a", real["a"], tier=2), health=PATIENT)
    greedy = {"options": {"temperature": 0}} if path == "/api/chat" else {"temperature": 0}
    async with corral.stream(STORY, path, model="smol", limit=60, **greedy) as response:
        beginning = b"".join([await response.content.readline() for _ in range(12)])
        servers[response.headers["x-corral-backend"]].kill()
        answer = Answer(beginning + await response.read())
    assert answer.is_complete
    assert answer.text.count(answer.text[:12]) == 1, "it started again"
    assert len(answer.text.split()) > 30
    assert await corral.metric("corral_continuations_total") == 1
    assert await corral.metric("corral_tokens_total", backend="a") == 0


async def test_a_cut_answer_is_not_continued_on_other_weights(fleet, real, llama_cpp):
    box = await llama_cpp()
    corral = await fleet.corral(
        entry("box", box), entry("a", real["a"], tier=2), health=PATIENT, queue={"outage_grace": 0}
    )
    async with corral.stream(
        STORY, model="smol", limit=200, options={"temperature": 0}
    ) as response:
        await response.content.readline()
        box.kill()
        assert "error" in json.loads((await response.read()).splitlines()[-1])
    assert await corral.metric("corral_tokens_total", backend="a") == 0


async def test_slots_come_from_the_server(fleet, llama_cpp):
    corral = await fleet.corral(entry("box", await llama_cpp("smol", "-np", "3")), health=PATIENT)
    (model,) = (await corral.status())["backends"][0]["models"]
    assert (model["slots"], model["loaded"]) == (3, True)
