import asyncio
import json
import re
import signal
import socket
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
import yaml

from app.settings import Settings
from simulator.answers import Answer
from simulator.processes import free_port
from tests.support.processes import run_corral, skip_if_quick
from tests.support.waiting import eventually


async def test_check_passes_a_sound_fleet_and_names_each_problem(fleet):
    a = await fleet.backend()
    valid = await run_corral("check", a.url)
    assert (valid.returncode, "up, Ollama 0.24.0: m:latest" in valid.stdout) == (0, True)
    Path("corral.yaml").write_text(f"aliases: {{helper: absent}}\nlisten: {(own := free_port())}")
    unsound = await run_corral(
        "check", a.url, f"127.0.0.1:{free_port()}", f"127.0.0.1:{own}", "--config", "corral.yaml"
    )
    assert unsound.returncode == 1
    assert "refuses connections" in unsound.stderr
    assert "where Corral itself listens" in unsound.stderr
    assert "the alias helper needs the model absent" in unsound.stderr


async def test_check_finds_a_dead_store_useless_globs_and_no_admin(fleet):
    settings = {
        "backends": [(await fleet.backend()).entry(models=["lama"])],
        "clients": [{"name": "bot", "key": "k"}],
        "cluster": {"url": f"redis://127.0.0.1:{free_port()}"},
    }
    Path("corral.yaml").write_text(json.dumps(settings))
    done = await run_corral("check", "--config", "corral.yaml")
    assert done.returncode == 1
    assert "a has m:latest, but its `models` setting allows none" in done.stderr
    assert "the store at cluster.url cannot be used" in done.stderr
    assert "Warning: nobody can pull models, drain or reload" in done.stdout


async def test_commands_find_corral_where_it_was_told_to_listen(fleet):
    corral = await fleet.corral(await fleet.backend())
    Path(".env").write_text(f"CORRAL_LISTEN=0.0.0.0:{corral.url.rpartition(':')[2]}")
    assert (await run_corral("reload")).stdout == "Reloaded.\n"
    assert (
        "leave /corral out" in (await run_corral("status", "--url", f"{corral.url}/corral/")).stderr
    )


async def test_mistakes_get_one_line_and_no_traceback():
    Path("corral.yaml").write_text("helth: {}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address, nobody = f"127.0.0.1:{taken.getsockname()[1]}", f"127.0.0.1:{free_port()}"
        for arguments, message in [
            (["serve", "--config", "corral.yaml"], "corral.yaml: helth: unknown setting"),
            (["check", "--config", "absent.yaml"], "absent.yaml: cannot be read"),
            (["serve", nobody, "--listen", address], "the port is in use"),
            (["status", "--url", nobody], "no Corral answers"),
        ]:
            done = await run_corral(*arguments)
            assert done.returncode
            (line,) = done.stderr.splitlines()
            assert message in line


async def test_a_new_key_works_for_status_and_maintenance(fleet):
    printed = (await run_corral("key", "no")).stdout
    key = re.search(r"corral-\S+", printed)[0]
    (client,) = yaml.safe_load(printed[printed.index("clients:") :])["clients"]
    a = await fleet.backend()
    corral = await fleet.corral(a.entry(name="[red]a"), clients=[client | {"admin": True}])
    assert "--key" in (await run_corral("status", "--url", corral.url)).stderr
    mistyped = await run_corral("status", "--url", corral.url, "--key", f"{key}x")
    assert "does not know that API key" in mistyped.stderr

    async def command(*arguments):
        done = await run_corral(*arguments, CORRAL_URL=corral.url, CORRAL_KEY=key)
        assert done.returncode == 0, done.stderr
        return done.stdout

    gate, running = a.hold(), asyncio.create_task(corral.chat(headers={"X-Api-Key": key}))
    await eventually(lambda: a.log)
    draining = asyncio.create_task(command("drain", "[red]a", "--wait"))
    await eventually(lambda: corral.core.pool.backends["[red]a"].is_draining)
    assert re.search(r"\[red\]a +up, draining +1 ", await command("status"))
    assert not draining.done()
    gate.set()
    assert "is idle" in await draining
    assert (await running).status == 200
    await command("undrain", "[red]a")
    assert await command("reload") == "Reloaded.\n"
    assert not json.loads(await command("status", "--json"))["backends"][0]["draining"]


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_each_request_is_one_log_line_that_says_why(fleet, processes, log_format):
    backends = [each.entry() for each in await fleet.pair()]
    process = await processes.corral(backends=backends, log={"format": log_format})
    corral = fleet.client(process.url)
    await eventually(lambda: corral.has_states(a="up", b="up"))
    await corral.chat("my diary", headers={"X-Request-Id": "mine"})
    await corral.get("/nope%0Aforged")
    await eventually(lambda: "forged" in process.log.read_text())
    *_, chat, odd = (text := process.log.read_text()).splitlines()
    fields = json.loads(chat) if log_format == "json" else dict(re.findall(r"(\w+)=(\S+)", chat))
    assert {
        "id": "mine",
        "model": "m:latest",
        "backend": "a",
        "why": "turn",
    }.items() <= fields.items()
    assert r"/nope\nforged" in odd
    assert "diary" not in text


async def test_sighup_reloads_and_sigterm_lets_accepted_work_finish(fleet, processes):
    a = await fleet.backend(tokens_per_second=50, answer_tokens=100_000, slots=2)
    b = await fleet.backend("quick")
    process = await processes.corral(backends=[a.entry()], timeouts={"shutdown": "3s"})
    corral, settings = fleet.client(process.url), json.loads(process.config.read_text())
    process.config.write_text(json.dumps(settings | {"backends": [a.entry(), b.entry(slots=1)]}))
    process.signal(signal.SIGHUP)
    await eventually(lambda: corral.has_states(b="up"))

    gate, accepted = b.hold(), asyncio.ensure_future(corral.chats(2, model="quick"))
    async with corral.stream() as endless:
        await eventually(lambda: corral.metric("corral_queued_requests"))
        process.signal(signal.SIGTERM)
        await eventually(lambda: "stopping" in process.log.read_text())
        assert [(await corral.get(path)).status for path in ("/readyz", "/healthz")] == [503, 200]
        assert (await corral.chat()).status == 503
        gate.set()
        assert all(reply.answer.is_complete for reply in await accepted)
        assert "Corral stopped" in Answer(await endless.read()).error
    assert await asyncio.to_thread(process.popen.wait, 20) == 0
    assert "Traceback" not in process.log.read_text()


async def test_the_end_of_a_pause_is_told_by_the_clock_of_whoever_asks(fleet):
    corral = await fleet.corral(await fleet.backend())
    there = {"CORRAL_URL": corral.url, "TZ": "XXX-9:17"}
    paused = await run_corral("pause", "a", "--for", "2h", **there)
    until = datetime.fromisoformat((await corral.status())["backends"][0]["paused_until"])
    expected = f"until {until.astimezone(timezone(timedelta(hours=9, minutes=17))):%Y-%m-%d %H:%M}"
    assert expected in paused.stdout
    assert expected in (await run_corral("status", **there)).stdout


async def test_a_wait_does_not_call_a_backend_idle_because_it_was_removed(fleet):
    skip_if_quick()  # before a request is left running
    a, b = await fleet.pair()
    entries = [a.entry()]
    corral = await fleet.corral(load=lambda: Settings(listen="127.0.0.1:0", backends=entries))
    gate, running = a.hold(), asyncio.create_task(corral.chat())
    await eventually(lambda: a.log)
    draining = asyncio.create_task(run_corral("drain", "a", "--wait", "--url", corral.url))
    await eventually(lambda: corral.core.pool.backends["a"].is_draining)
    entries[:] = [b.entry()]
    await corral.post("/corral/reload")
    done = await draining
    gate.set()
    assert (await running).backend == "a"
    assert (done.returncode, "idle" in done.stdout) == (1, False)
    assert "may still be answering" in done.stderr


async def test_undrain_says_what_still_keeps_requests_off_a_backend(fleet):
    corral = await fleet.corral(a := await fleet.backend())

    async def undrain():
        return (await run_corral("undrain", "a", "--url", corral.url)).stdout

    assert await undrain() == "a takes requests again.\n"
    await corral.post("/corral/backends/a/pause")
    assert await undrain() == "a is no longer draining, but is paused.\n"
    await corral.post("/corral/backends/a/resume")
    await a.kill()
    await eventually(lambda: corral.has_states(a="down"))
    assert await undrain() == "a is no longer draining, but is down.\n"


async def test_a_report_keeps_the_spaces_and_joiners_of_a_name(fleet):
    names = ["山田\u3000太郎", "Ana\u00a0Li", "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627"]
    webui = {"name": "webui", "networks": ["127.0.0.1"], "user_header": "X-User"}
    corral = await fleet.corral(await fleet.backend(), clients=[webui])
    for name in names:
        await corral.chat(headers={"X-User": name})
    report = (await run_corral("usage", "--csv", "--by", "user", "--url", corral.url)).stdout
    assert {line.split(",")[0] for line in report.splitlines()[1:]} == set(names)
