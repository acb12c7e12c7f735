"""`corral restart`, with real processes."""

import asyncio
import os
import pty
import socket
from collections import Counter

import httpx
import psutil
import pytest

from simulator.answers import Answer, body_for
from tests.support.processes import run_corral
from tests.support.waiting import eventually


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def restart(client):
    """On a new connection, as the command has, since an old one may lead to an old process."""
    async with httpx.AsyncClient(trust_env=False, timeout=60) as fresh:
        return await fresh.post(f"{client.url}/corral/restart")


@pytest.fixture
async def started(fleet, processes):
    async def start(**options):
        backend = await fleet.backend(slots=16, tokens_per_second=200)
        backends = [backend.entry(slots=16)]
        process = await processes.corral(backends=backends, timeouts={"shutdown": 1}, **options)
        return process, fleet.client(process.url), backend

    return start


async def test_ten_restarts_under_load_refuse_and_cut_nothing_and_usage_is_exact(started):
    process, corral, backend = await started()
    given, pids, is_over = Counter(), [process.popen.pid], False

    def note(body):
        answer = Answer(body)
        assert answer.is_complete
        last = answer.frames[-1]
        given.update(requests=1, prompt_tokens=last["prompt_eval_count"])
        given.update(completion_tokens=last["eval_count"])

    async def ask_on(limits):
        # httpx never tries again by itself, and so hides no connection that was closed under it.
        async with httpx.AsyncClient(trust_env=False, timeout=60, limits=limits) as client:
            while not is_over:
                note(
                    (
                        await client.post(f"{corral.url}/api/chat", json=body_for("/api/chat"))
                    ).content
                )

    ways = [httpx.Limits(), httpx.Limits(), httpx.Limits(max_keepalive_connections=0)]
    load = asyncio.gather(*map(ask_on, ways))
    gate, held = asyncio.Event(), []

    async def hold_one(request):
        if request.headers.get("x-request-id") == "long":
            held.append(request)
            await gate.wait()

    backend.answer_with(hold_one)
    longest = asyncio.ensure_future(corral.chat(headers={"X-Request-Id": "long"}))
    await eventually(lambda: held)
    for _ in range(10):
        pids.append((await restart(corral)).json()["pid"])
    assert not has_ended(pids[0])
    gate.set()
    note((await longest).body)
    is_over = True
    await load
    await corral.close()
    await eventually(lambda: all(map(has_ended, pids[:-1])))
    async with httpx.AsyncClient(trust_env=False) as client:
        (row,) = (await client.get(f"{corral.url}/corral/usage?by=client")).json()["usage"]
    assert row == {"client": "anonymous", **given}
    assert len(set(pids)) == 11
    assert given["requests"] > 30
    assert process.log.read_text().count("is listening on") == 11


async def test_if_the_new_one_cannot_start_the_old_one_carries_on_and_it_says_why(started):
    process, corral, _ = await started()
    settings = process.config.read_text()
    process.config.write_text(settings.replace('"timeouts"', '"timeuots"'))
    failed = await run_corral("restart", "--url", corral.url)
    assert failed.returncode == 1
    assert "the old one carries on" in failed.stderr
    assert "did you mean timeouts" in failed.stderr
    assert (await corral.chat()).status == 200

    process.config.write_text(settings)
    await corral.close()
    assert "has taken over" in (await run_corral("restart", "--url", corral.url)).stdout
    assert await asyncio.to_thread(process.popen.wait, 20) == 0
    process.signal(9)


async def test_systemd_is_told_of_the_new_main_process(started, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        systemd.settimeout(5)
        monkeypatch.setenv("NOTIFY_SOCKET", "notify")
        _, corral, _ = await started()
        pid = (await restart(corral)).json()["pid"]
        assert systemd.recv(100) == b"MAINPID=%d" % pid


@pytest.mark.parametrize(
    ("variable", "advice"),
    [("CORRAL_IMAGE=1", "replicas"), ("SYSTEMD_EXEC_PID=$$", "NotifyAccess")],
)
async def test_it_refuses_where_the_new_process_would_die_with_the_old(started, variable, advice):
    _, corral, _ = await started(wrapper=["sh", "-c", f'export {variable}; exec "$@"', "sh"])
    refused = await restart(corral)
    assert refused.status_code == 409
    assert advice in refused.json()["error"]


async def test_it_works_after_its_terminal_has_been_closed(started):
    ends = pty.openpty()
    # The outer shell leads the session, so that the terminal does not become its own.
    wrapper = ["sh", "-c", f'sh -c \'exec "$@" 2>{os.ttyname(ends[1])}\' sh "$@"; sleep 60', "sh"]
    _, corral, _ = await started(wrapper=wrapper)
    for each in ends:
        os.close(each)
    assert (await restart(corral)).status_code == 200
