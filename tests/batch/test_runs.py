import asyncio
import csv
import json
import os
import shutil
import signal
import sys
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from subprocess import PIPE

import pytest
from aiohttp import web
from typer.testing import CliRunner

from app.cli import cli
from app.features.batch import sender
from app.features.batch.journal import Journal, Result
from simulator.language import answer_to, embed
from simulator.processes import ROOT
from simulator.wire import Refusal
from tests.support.waiting import eventually

USUAL = ["batch", "in.csv", "--output", "out.csv", "--model", "m"]


def make_input(rows):
    Path("in.csv").write_text("id,Text\n" + "".join(f"{n:03},row {n}\n" for n in range(rows)))


def output():
    with Path("out.csv").open() as file:
        return list(csv.DictReader(file))


def asked(*backends):
    return [body["messages"][-1]["content"] for each in backends for body in each.bodies()]


async def batch(*arguments, column="text"):
    chosen = ["--column", column] if column else []
    return await asyncio.to_thread(CliRunner().invoke, cli, [*USUAL, *chosen, *arguments])


@pytest.fixture(autouse=True)
def _own_logging(monkeypatch):
    monkeypatch.setattr("app.telemetry.logs.configure_logs", lambda settings: None)


@pytest.mark.parametrize("through_corral", [True, False])
async def test_every_row_comes_back_in_order_with_each_backends_share(fleet, through_corral):
    a, b = await fleet.pair(tokens_per_second=3000)
    corral = await fleet.corral(a, b)
    make_input(300)
    done = await batch(
        *["--url", corral.url] if through_corral else ["--backend", a.url, "--backend", b.url]
    )
    assert done.exit_code == 0, done.output
    assert output() == [
        {"id": f"{n:03}", "Text": f"row {n}", "response": answer_to(f"row {n}"), "error": ""}
        for n in range(300)
    ]
    assert all(f" {each.served} rows" in done.stdout for each in (a, b))


async def test_a_colleague_goes_ahead_of_a_batch(fleet):
    a = await fleet.backend()
    corral, gate = await fleet.corral(a.entry(slots=1)), asyncio.Event()

    async def wait(_):
        await gate.wait()

    a.answer_with(wait, "/api/chat")
    make_input(20)
    running = asyncio.create_task(batch("--url", corral.url))
    await eventually(lambda: corral.core.scheduler.queued == 19)
    chat = asyncio.create_task(corral.chat("colleague"))
    await eventually(lambda: corral.core.scheduler.queued == 20)
    gate.set()
    await asyncio.gather(running, chat)
    assert asked(a)[1] == "colleague"


async def test_a_clients_limit_slows_it_and_fails_no_row(fleet, monkeypatch):
    monkeypatch.setattr(sender, "_PAUSE", 0.05)
    clients = [{"name": "x", "key": "k", "max_concurrent": 2}]
    corral = await fleet.corral(await fleet.backend(tokens_per_second=3000), clients=clients)
    make_input(60)
    assert "API key" in (await batch("--url", corral.url)).stderr
    assert (await batch("--url", corral.url, "--key", "k")).exit_code == 0


async def test_templates_options_and_taken_names(fleet):
    a = await fleet.backend()
    Path("in.csv").write_text("Title,Review Text,Response\nA,{{ 7 * 7 }},old\n")
    Path("schema.json").write_text('{"type": "object"}', "utf-8-sig")
    done = await batch(
        *("--backend", a.url, "--prompt", '{{ row.title }}: {{ row["Review Text"] }}'),
        *(
            "--system",
            "{x} {{ y }}",
            "--format",
            "schema.json",
            "--temperature",
            "0",
            "--seed",
            "1",
        ),
        *("--option", "num_predict=3", "--option", "stop=END"),
        column=None,
    )
    (body,) = a.bodies()
    assert [each["content"] for each in body["messages"]] == ["{x} {{ y }}", "A: {{ 7 * 7 }}"]
    assert body["options"] == {"temperature": 0, "seed": 1, "num_predict": 3, "stop": ["END"]}
    assert (body["format"], done.exit_code) == ({"type": "object"}, 1)
    (row,) = output()
    assert (row["Response"], row["response_2"], "not valid JSON" in row["error"]) == (
        "old",
        "",
        True,
    )


async def test_an_embedding_model_gives_vectors(fleet):
    make_input(2)
    await batch(
        "--backend", (await fleet.backend("embed")).url, "--model", "embed", "--output", "v.jsonl"
    )
    rows = [json.loads(line) for line in Path("v.jsonl").read_text().splitlines()]
    assert [row["response"] for row in rows] == [embed("row 0"), embed("row 1")]


async def test_failed_rows_get_their_error_and_only_they_are_tried_again(fleet):
    a = await fleet.backend()

    async def refuse_one(request):
        if "bad" in await request.text():
            raise Refusal(400, "the input length exceeds the context length")

    a.answer_with(refuse_one)
    Path("in.csv").write_text("id,Text\n1,good\n2,\n3,bad\n")
    assert (await batch("--backend", a.url)).exit_code == 1
    assert [row["error"][:14] for row in output()] == ["", "the cell is em", "the input leng"]
    a.intercept = None
    await batch("--backend", a.url)
    assert (asked(a), output()[2]["response"]) == (["good", "bad", "bad"], answer_to("bad"))


async def test_mistakes_stop_it_before_any_work_and_overwrite_nothing(fleet):
    a = await fleet.backend()
    make_input(3)
    Path("precious.csv").write_text("mine")
    os.link("in.csv", "link.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments, cause in [
        (["--column", "Txet"], "the columns are 'id', 'Text'"),
        (["--model", "absent"], "the models are m:latest"),
        (["--output", "link.csv"], "overwrite the input"),
        (["--output", "precious.csv"], "exists already"),
        (["--output", "out.pdf"], "must end in"),
        (["--output", "absent/out.csv"], "no folder"),
        (["--prompt", "x"], "either --column or --prompt"),
        (["--format", "absent.json"], "cannot be read"),
        (["--option", "num_predcit=4"], "did you mean num_predict"),
        (["--option", "num_predict=few"], "takes a number"),
    ]:
        done = await batch("--backend", a.url, *arguments)
        assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr
    assert ({path: path.read_bytes() for path in Path().iterdir()}, asked(a)) == (before, [])


async def test_a_run_with_no_answers_may_be_corrected(fleet):
    a = await fleet.backend()
    make_input(2)
    assert (await batch("--backend", a.url, "--format", "json")).exit_code == 1
    assert (await batch("--backend", a.url, "--option", "from_the_future=1")).exit_code == 0
    assert [row["response"] for row in output()] == [answer_to("row 0"), answer_to("row 1")]


async def test_an_ollama_given_as_the_corral_is_refused(fleet):
    a = await fleet.backend()
    make_input(2)
    done = await batch("--url", a.url)
    assert (done.exit_code, "name it with --backend" in done.stderr, asked(a)) == (2, True, [])


async def test_a_finished_run_is_neither_repeated_nor_mixed_with_another(fleet):
    a = await fleet.backend("m", "n")
    make_input(3)
    assert [(await batch("--backend", a.url)).exit_code for _ in range(2)] == [0, 0]
    assert "the model changed" in (await batch("--backend", a.url, "--model", "n")).stderr
    assert "the system changed" in (await batch("--backend", a.url, "--system", "x")).stderr
    Path("out.csv").write_text("my notes")
    assert "was edited" in (await batch("--backend", a.url)).stderr
    make_input(4)
    assert "the input changed" in (await batch("--backend", a.url)).stderr
    assert (len(asked(a)), Path("out.csv").read_text()) == (3, "my notes")


async def test_progress_in_format_1_is_carried_on(fleet):
    a = await fleet.backend()
    make_input(3)
    shutil.copy(ROOT / "tests" / "fixtures" / "batch-format-1.progress", "out.csv.progress")
    assert (await batch("--backend", a.url)).exit_code == 0
    assert (asked(a), [row["response"] for row in output()]) == (
        ["row 1"],
        [answer_to(f"row {n}") for n in range(3)],
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL, "outage"])
@pytest.mark.usefixtures("processes")
async def test_the_same_command_carries_on(fleet, monkeypatch, stop):
    a = await fleet.backend(tokens_per_second=1500)
    make_input(200)
    if stop == "outage":
        monkeypatch.setattr(sender, "OUTAGE_TIMEOUT", 0.1)
        first = asyncio.create_task(batch("--backend", a.url))
        await eventually(lambda: a.served > 50)
        await a.kill()
        assert "the same command carries on" in (await first).stderr
        await a.start()
    else:
        first = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "app", *USUAL, "--column", "text", "--backend", a.url),
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stderr=PIPE,
            # A shell that runs the tests in the background has them ignore it.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        await eventually(lambda: a.served > 50)
        first.send_signal(signal.SIGSTOP)
        assert "another run" in (await batch("--backend", a.url)).stderr
        first.send_signal(stop)
        with suppress(ProcessLookupError):
            first.send_signal(signal.SIGCONT)
        assert b"Traceback" not in (await first.communicate())[1]
    assert not Path("out.csv").exists()

    assert (await batch("--backend", a.url)).exit_code == 0
    assert [row["response"] for row in output()] == [answer_to(f"row {n}") for n in range(200)]
    assert sum(times - 1 for times in Counter(asked(a)).values()) <= 4, "only those in flight"


async def test_an_input_that_is_saved_in_mid_run_stops_it(fleet):
    a = await fleet.backend(tokens_per_second=3000)
    make_input(2000)
    running = asyncio.create_task(batch("--backend", a.url))
    await eventually(lambda: a.served > 5)
    with Path("in.csv").open("r+") as file:
        file.write(Path("in.csv").read_text().replace("row", "new"))
    assert "changed during the run" in (await running).stderr
    assert not any("new" in text for text in asked(a))


@pytest.mark.parametrize("flag", [["--no-think"], ["--option", "think=False"]])
async def test_a_thought_with_no_answer_is_an_error_that_names_the_cure(fleet, flag):
    a = await fleet.backend("think")
    make_input(2)
    asking = ["--backend", a.url, "--model", "think", "--option", "num_predict=4"]
    assert (await batch(*asking)).exit_code == 1
    assert ["--no-think" in row["error"] for row in output()] == [True, True]
    assert (await batch(*asking, *flag)).exit_code == 0
    assert [row["response"] for row in output()] == [answer_to(f"row {n}", 4) for n in range(2)]
    assert "options changed" in (await batch(*asking, "--think")).stderr


@pytest.mark.parametrize("model", ["m", "embed", "piped"])
async def test_a_row_longer_than_the_context_is_an_error(fleet, model):
    a = await fleet.backend("m", "embed", context=50)
    corral = await fleet.corral(a, pipelines={"piped": {"steps": [{"name": "s", "model": "m"}]}})
    Path("in.csv").write_text("Text\nshort\n" + "long " * 60)
    assert (await batch("--url", corral.url, "--model", model)).exit_code == 1
    assert ["num_ctx" in row["error"] for row in output()] == [False, True]


@pytest.mark.parametrize(
    ("encoding", "written"),
    [("utf-8-sig", "utf-8-sig"), ("utf-8", "utf-8"), ("cp1252", "utf-8-sig"), ("utf-16", "utf-16")],
)
async def test_the_inputs_dialect_can_be_kept(fleet, encoding, written):
    a = await fleet.backend()
    Path("in.csv").write_bytes("id;text\n1;café\n".encode(encoding))
    done = await batch("--backend", a.url, "--keep-dialect")
    expected = f"id;text;response;error\r\n1;café;{answer_to('café')};\r\n"
    assert Path("out.csv").read_bytes() == expected.encode(written)
    assert ("read as cp1252" in done.stderr) == (encoding == "cp1252")
    refused = await batch("--backend", a.url, "--keep-dialect", "--output", "out.xlsx")
    assert "CSV or TSV" in refused.stderr


async def test_chats_in_json_lines_are_sent_as_chats(fleet):
    a = await fleet.backend()
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "How?"}]}]
    body = {"model": "gpt-4o", "messages": chat, "max_tokens": 50, "seed": 1}
    cells = [chat, in_parts, body, body | {"n": 2}, {"role": "cook"}]
    Path("in.jsonl").write_text("".join(json.dumps({"body": each}) + "\n" for each in cells))
    command = ["batch", "in.jsonl", *USUAL[2:], "--column", "body", "--backend", a.url]
    await asyncio.to_thread(CliRunner().invoke, cli, [*command, "--seed", "2"])
    assert [each["error"] for each in output()] == ["", "", "", "a batch of chats cannot use n", ""]
    sent = [(each["model"], each["messages"], each["options"]) for each in a.bodies()]
    assert ("m", chat, {"seed": 2}) in sent
    assert ("m", chat, {"seed": 2, "num_predict": 50}) in sent
    assert sorted(asked(a)) == ["How?", "Why?", "Why?", '{"role": "cook"}']


async def test_it_writes_what_it_has_and_then_waits_for_the_machine(fleet, monkeypatch):
    monkeypatch.setattr(sender, "OUTAGE_TIMEOUT", 0)
    monkeypatch.setattr(sender, "_PAUSE", 0.05)
    monkeypatch.setattr("app.cli.batch.warn", (warnings := []).append)
    a = await fleet.backend(tokens_per_second=1000)
    make_input(200)
    assert "no row has been answered" in (await batch("--partial")).stderr
    first = asyncio.create_task(batch("--backend", a.url))
    await eventually(lambda: a.served > 20)
    await a.kill()
    assert "--partial" in (await first).stderr

    assert (await batch("--partial")).exit_code == 1
    assert output()[0]["response"] == answer_to("row 0")
    assert (output()[199]["response"], output()[199]["error"]) == ("", "not answered yet")

    waiting = asyncio.create_task(batch("--backend", a.url, "--wait"))
    await eventually(lambda: warnings)
    await a.start()
    assert (await waiting).exit_code == 0
    assert [each["response"] for each in output()] == [answer_to(f"row {n}") for n in range(200)]


async def test_a_fallback_models_answer_is_not_passed_off_as_the_models(fleet):
    aliases = {"helper": {"target": "absent", "fallback": ["m"]}}
    corral = await fleet.corral(await fleet.backend(), aliases=aliases)
    make_input(1)
    done = await batch("--url", corral.url, "--model", "helper")
    (row,) = output()
    assert (done.exit_code, row["response"]) == (0, answer_to("row 0"))
    assert "1 degraded (fallback=m): row 1\n" in done.stdout


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "1 cut short by the model's num_predict or a full context: row 1"),
        ({"max_tokens": 3}, "100%\nWrote"),
        ({"max_tokens": 3, "response_format": {"type": "json_object"}}, "row 1: the answer is not"),
    ],
)
async def test_an_answer_that_was_cut_short_is_named_unless_asked_for(fleet, fields, said):
    async def cut(_):
        message = {"role": "assistant", "content": '{"a": '}
        reply = {"model": "m", "message": message, "done": True, "done_reason": "length"}
        return web.Response(text=json.dumps(reply) + "\n", content_type="application/x-ndjson")

    (a := await fleet.backend()).answer_with(cut, "/api/chat")
    body = {"messages": [{"role": "user", "content": "Why?"}], **fields}
    Path("in.jsonl").write_text(json.dumps({"body": body}))
    command = ["batch", "in.jsonl", *USUAL[2:], "--column", "body", "--backend", a.url]
    assert said in (await asyncio.to_thread(CliRunner().invoke, cli, command)).stdout


def test_a_corrected_job_does_not_keep_the_old_ones_errors():
    with closing(Journal(Path("out.csv"))) as journal:
        journal.adopt({"column": "Notes"})
        journal.record(1, Result(error="the cell is empty"))
        journal.adopt({"column": "Text"})
        assert journal.result(1) == Result()


async def test_a_run_is_not_carried_on_with_another_delimiter(fleet):
    asking = ["--backend", (await fleet.backend()).url, "--no-header", "--delimiter"]
    Path("in.csv").write_text("Good, cheap;1\nBad, dear;2\n")
    assert (await batch(*asking, ",", column="1")).exit_code == 0
    assert "the delimiter changed" in (await batch(*asking, ";", column="1")).stderr
