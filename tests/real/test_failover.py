"""A real server, or its runner, dies in mid-answer, and real clients notice only a pause."""

import asyncio
import os
from subprocess import DEVNULL, PIPE

import anthropic
import ollama
import openai
import pytest

from simulator.answers import Answer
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


async def test_the_anthropic_client(real_corral, record_failure):
    async with (
        anthropic.AsyncAnthropic(base_url=real_corral.url, api_key="unused") as client,
        client.messages.stream(
            model="smol", messages=MESSAGES, max_tokens=LENGTH, extra_body={"temperature": 0}
        ) as stream,
    ):
        for _ in range(5):
            await anext(stream.text_stream)
        record_failure()
        message = await stream.get_final_message()
    (block,) = message.content
    assert_whole_story(block.text)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", LENGTH)


async def test_the_responses_client(real_corral, record_failure):
    asked = {"model": "smol", "input": STORY, "max_output_tokens": LENGTH, "temperature": 0}
    async with openai.AsyncOpenAI(base_url=f"{real_corral.url}/v1", api_key="unused") as client:
        # The library takes so long over its first events that the answer could end meanwhile.
        async with client.responses.stream(**asked | {"max_output_tokens": 2}) as stream:
            await stream.until_done()
        async with client.responses.stream(**asked) as stream:
            async for event in stream:
                if event.sequence_number == 8:
                    record_failure()
            response = await stream.get_final_response()
    assert_whole_story(response.output_text)
    assert (len(response.output), response.usage.output_tokens) == (1, LENGTH)


@pytest.mark.parametrize(
    "path", ["/api/chat", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
)
@pytest.mark.parametrize("record_failure", ["kill"], indirect=True)
async def test_a_thought_starts_again(real_corral, record_failure, path):
    """With Qwen's template, this model thinks for as long as it may."""
    recipe = {"from": "smol", "renderer": "qwen3.5", "parser": "qwen3.5", "stream": False}
    assert (await real_corral.post("/api/create", {"model": "thinker"} | recipe)).status == 200
    greedy = {"temperature": 0, "options": {"temperature": 0}}
    async with real_corral.stream(STORY, path, model="thinker", limit=30, **greedy) as response:
        beginning = b"".join([await response.content.readline() for _ in range(15)])
        record_failure()
        answer = Answer(beginning + await response.read())
    assert (answer.is_complete, answer.text) == (True, "")
    assert answer.thought.count(answer.thought[:8]) >= 2
