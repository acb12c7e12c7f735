"""Batches, conversations and pipelines on real servers."""

import asyncio
import csv
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.processes import run_corral
from tests.support.real import ollama_cli
from tests.support.waiting import eventually


async def test_500_rows_are_labelled_although_a_server_is_killed(real, real_corral):
    rows = [[f"{n:04}", f"{('Good', 'Bad')[n % 2]} {n}"] for n in range(500)]
    with Path("in.csv").open("w") as file:
        csv.writer(file).writerows([["id", "Review"], *rows])
    arguments = ["batch", "in.csv", "--model", "smol", "--column", "Review", "--output", "out.csv"]
    arguments += ["--option", "num_predict=1", "--temperature", "0", "--url", real_corral.url]
    batch = asyncio.create_task(run_corral(*arguments, timeout=400))
    backends = real_corral.core.pool.backends.values()
    await eventually(lambda: sum(each.answer_tokens for each in backends) > 250, timeout=300)
    real["a"].kill()
    done = await batch
    assert done.returncode == 0, done.stdout + done.stderr
    with Path("out.csv").open() as file:
        labelled = list(csv.reader(file))[1:]
    assert [row[:2] for row in labelled] == rows
    assert all(response and not error for _, _, response, error in labelled)


async def test_a_conversation_outlives_corral_and_its_backend(real, fleet, processes):
    settings = {"backends": [{"name": name, "url": each.url} for name, each in real.items()]}
    headers, options = {"X-Corral-Conversation": "one"}, {"num_predict": 4, "temperature": 0}
    history = []

    async def turn(process, text, **fields):
        corral = fleet.client(process.url)
        reply = await corral.chat(text, headers=headers, **{"model": None} | fields)
        history.append({"role": "user", "content": text})
        whole = {"model": "smol", "messages": history, "options": options, "stream": False}
        direct = await fleet.client(real[reply.backend].url).post("/api/chat", whole)
        assert reply.answer.frames[-1]["prompt_eval_count"] == direct.json["prompt_eval_count"]
        history.append({"role": "assistant", "content": reply.answer.text})
        return reply.backend

    first = await processes.corral(**settings)
    await turn(first, "My name is Ada.", model="smol", options=options)
    first.kill()
    second = await processes.corral(**settings)
    home = await turn(second, "I live by the sea.")
    real[home].kill()
    assert await turn(second, "What is my name?") != home
    assert (await fleet.client(second.url).get("/corral/conversations/one")).json[
        "messages"
    ] == history


async def test_a_pipeline_runs_through_the_cli_with_each_step_on_its_own_machine(real, fleet):
    service, brief = await fleet.backend(), {"num_predict": 6, "temperature": 0}

    async def find(_):
        return web.json_response({"notes": "Dragons are large."})

    service.answer_with(find)
    steps = [
        {"name": "topic", "model": "smol", "labels": ["cpu"], "prompt": "Topic of: {{ input }}"},
        {"name": "notes", "url": f"{service.url}/find", "body": {"q": "{{ steps.topic }}"}},
        {"name": "reply", "model": "smol", "labels": ["gpu"], "prompt": "{{ steps.notes.notes }}"},
    ]
    steps[0]["options"] = steps[2]["options"] = brief
    corral = await fleet.corral(
        {"name": "a", "url": real["a"].url, "labels": ["cpu"]},
        {"name": "b", "url": real["b"].url, "labels": ["gpu"]},
        pipelines={"answer": {"steps": steps}},
    )
    for arguments, expected in (("list",), "answer:latest"), (("show", "answer"), "pipeline"):
        assert expected in (await ollama_cli(corral.url, *arguments)).stdout
    done = await ollama_cli(corral.url, "run", "answer", "dragons")
    direct = await fleet.client(real["b"].url).chat(
        "Dragons are large.", model="smol", options=brief
    )
    assert done.stdout.strip() == direct.answer.text.strip()
    assert service.bodies("/find")[0]["q"]
    for step, backend in (("topic", "a"), ("reply", "b")):
        assert (
            await corral.metric("corral_pipeline_step_seconds_count", step=step, backend=backend)
            == 1
        )


async def test_a_split_call_gives_the_vectors_of_one_server(own_real, fleet):
    servers = [await own_real(mini="mini-embed") for _ in range(2)]
    corral = await fleet.corral(*(server.url for server in servers))
    body = {"model": "mini", "input": [f"Sentence number {n}" for n in range(40)]}
    split, alone = [
        (await each.post("/api/embed", body)).json
        for each in (corral, fleet.client(servers[0].url))
    ]
    assert split["prompt_eval_count"] == alone["prompt_eval_count"]
    for vector, expected in zip(split["embeddings"], alone["embeddings"], strict=True):
        assert vector == pytest.approx(expected, abs=1e-5)
    assert all(each["models"][0]["loads"] for each in (await corral.status())["backends"])


async def test_a_row_longer_than_the_context_is_refused(real_corral):
    Path("in.csv").write_text("Text\nshort\n" + "long " * 400)
    asking = (
        "--model",
        "smol",
        "--column",
        "Text",
        "--output",
        "out.csv",
        "--url",
        real_corral.url,
    )
    done = await run_corral(
        "batch", "in.csv", *asking, "--option", "num_ctx=256", "--option", "num_predict=2"
    )
    assert (done.returncode, "row 2:" in done.stdout, "num_ctx" in done.stdout) == (1, True, True)
