"""A real server, or its runner, dies in mid-answer, and real clients notice only a pause."""

import asyncio
import os
from subprocess import DEVNULL, PIPE

import ollama
import openai
import pytest

from tests.support.processes import program

STORY = "Write a very long story about a dragon."
MESSAGES = [{"role": "user", "content": STORY}]
LENGTH = 60


@pytest.fixture(params=["kill", "kill_runners"])
async def record_failure(request, real, real_corral):
    """Kills whichever backend is answering. Afterwards, the answer must have been continued."""

    def kill_the_busy_one():
        (busy,) = [name for name, each in real_corral.core.pool.backends.items() if each.leases]
        getattr(real[busy], request.param)()

    yield kill_the_busy_one
    assert await real_corral.metric("corral_continuations_total") == 1


def assert_whole_story(text):
    assert text.startswith("Once upon a time")
    assert text.count("Once upon") == 1, "it started again"
    assert "  " not in text
    assert len(text.split()) > LENGTH / 2


async def test_the_ollama_client(real_corral, record_failure):
    client, parts = ollama.AsyncClient(real_corral.url), []
    options = {"num_predict": LENGTH, "temperature": 0}
    async for part in await client.chat("smol", MESSAGES, options=options, stream=True):
        parts.append(part)
        if len(parts) == 5:
            record_failure()
    uncut = await client.chat("smol", MESSAGES, options={"num_predict": 1})
    await client.close()
    assert_whole_story("".join(part.message.content for part in parts))
    assert [part.done for part in parts] == [False] * LENGTH + [True]
    assert (parts[-1].eval_count, parts[-1].prompt_eval_count) == (LENGTH, uncut.prompt_eval_count)


async def test_the_openai_client(real_corral, record_failure):
    chunks = []
    async with openai.AsyncOpenAI(base_url=f"{real_corral.url}/v1", api_key="unused") as client:
        async for chunk in await client.chat.completions.create(
            model="smol",
            messages=MESSAGES,
            max_tokens=LENGTH,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        ):
            chunks.append(chunk)
            if len(chunks) == 5:
                record_failure()
    assert_whole_story("".join(chunk.choices[0].delta.content for chunk in chunks[:-1]))
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-2].choices[0].finish_reason == "length"
    assert chunks[-1].usage.completion_tokens == LENGTH


async def test_the_cli(real_corral, record_failure):
    # The CLI cannot pass options, so the limit is the model's own.
    recipe = {"from": "smol", "parameters": {"num_predict": LENGTH, "temperature": 0}}
    created = await real_corral.post("/api/create", {"model": "teller", "stream": False} | recipe)
    assert created.status == 200
    cli = await asyncio.create_subprocess_exec(
        *(program("ollama"), "run", "teller", STORY),
        env=os.environ | {"OLLAMA_HOST": real_corral.url},
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=DEVNULL,
    )
    beginning = await cli.stdout.readexactly(16)
    record_failure()
    text = (beginning + await cli.stdout.read()).decode()
    assert await cli.wait() == 0
    assert_whole_story(text)
    assert await real_corral.metric("corral_tokens_total", kind="completion") == LENGTH
