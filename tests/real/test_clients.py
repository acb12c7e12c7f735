"""The clients that people use, unchanged, through Corral on two real servers."""

import asyncio

import anthropic
import ollama
import openai

from tests.support.real import ollama_cli
from tests.support.waiting import eventually

QUESTION = [{"role": "user", "content": "Count to ten"}]


async def test_the_cli(real_corral, real, fleet):
    async def cli(*arguments):
        done = await ollama_cli(real_corral.url, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    listed = [row.split()[0] for row in (await cli("list")).splitlines()[1:]]
    assert sorted(listed) == ["mini-embed:latest", "only-a:latest", "smol:latest"]
    assert "bert" in await cli("show", "mini-embed")
    assert (await cli("run", "only-a", "Say only the word yes.")).strip()
    assert (await cli("run", "mini-embed", "hello")).count(",") == 383
    await cli("stop", "only-a")

    for name in real:
        await real_corral.chat(model="smol", limit=1, headers={"X-Corral-Backend": name})
    assert {"smol:latest", "mini-embed:latest"} <= set((await cli("ps")).split())
    await cli("stop", "smol")
    for direct in [fleet.client(server.url) for server in real.values()]:

        async def is_unloaded(direct=direct):
            return "smol:latest" not in await direct.model_names("/api/ps")

        await eventually(is_unloaded)
    assert "smol:latest" not in await cli("ps")


async def test_the_ollama_client(real_corral):
    client, options = ollama.AsyncClient(real_corral.url), {"num_predict": 5, "temperature": 0}
    whole = await client.chat("only-a", QUESTION, options=options)
    parts = [p async for p in await client.chat("only-a", QUESTION, options=options, stream=True)]
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert (await client.generate("smol", "Hi", options=options)).eval_count == 5
    embedded = await client.embed("mini-embed", "This is an example sentence")
    assert [round(x, 2) for x in embedded.embeddings[0][:3]] == [0.07, 0.06, 0.05]
    assert len((await client.list()).models) == 3
    await client.close()


async def test_the_openai_client(real_corral):
    async with openai.AsyncOpenAI(base_url=f"{real_corral.url}/v1", api_key="unused") as client:
        asked = {"model": "only-a", "messages": QUESTION, "max_tokens": 5, "temperature": 0}
        whole = await client.chat.completions.create(**asked)
        chunks = [c async for c in await client.chat.completions.create(**asked, stream=True)]
        assert (
            "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
        )
        response = await client.responses.create(model="smol", input="Hi", max_output_tokens=5)
        assert response.output_text
        embedded = await client.embeddings.create(model="mini-embed", input=["a", "b"])
        assert [len(each.embedding) for each in embedded.data] == [384, 384]
        assert len([model async for model in client.models.list()]) == 3


async def test_the_anthropic_client(real_corral):
    async with anthropic.AsyncAnthropic(base_url=real_corral.url, api_key="unused") as client:
        asked = {"model": "only-a", "messages": QUESTION, "max_tokens": 5}
        assert (await client.messages.create(**asked)).content[0].text
        async with client.messages.stream(**asked) as stream:
            text = "".join([piece async for piece in stream.text_stream])
            assert (await stream.get_final_message()).content[0].text == text != ""


async def test_a_killed_server_is_dropped_and_used_again_after_its_restart(fleet, real):
    entries = [{"name": name, "url": server.url} for name, server in real.items()]
    health = {"interval": "200ms", "timeout": "5s"}
    # On a busy machine a load is overdue at times, and its stream would rightly move away.
    corral = await fleet.corral(*entries, health=health, routing={"hedge": False})

    async def backends_used():
        replies = await corral.chats(4, model="smol", limit=8)
        assert all(reply.answer.is_complete for reply in replies)
        return {reply.backend for reply in replies}

    assert await backends_used() == {"a", "b"}
    real["a"].kill()
    assert await backends_used() == {"b"}
    assert await corral.states() == {"a": "down", "b": "up"}
    assert (await corral.chat(model="only-a")).status == 503

    await asyncio.to_thread(real["a"].start)
    await eventually(lambda: corral.has_states(a="up"))
    assert await backends_used() == {"a", "b"}
