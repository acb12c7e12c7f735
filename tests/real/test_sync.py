"""Copies between real servers."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from simulator.processes import ROOT, Process
from simulator.real import LIBRARY, RealOllama
from tests.support.processes import program, run, run_corral
from tests.support.real import ollama_cli, ollama_with_models
from tests.support.waiting import eventually

HEALTH = {"interval": "200ms", "timeout": "5s"}


def manifests(server):
    files = (each for each in (server.models / "manifests").rglob("*") if each.is_file())
    try:
        return {str(each.relative_to(server.models)): each.read_bytes() for each in files}
    except FileNotFoundError:  # the server is changing them
        return manifests(server)


def entries(**servers):
    return [{"name": name, "url": server.url} for name, server in servers.items()]


async def create(url, name, system):
    Path("Modelfile").write_text(f"FROM smol\nSYSTEM {system}\n")
    done = await ollama_cli(url, "create", name, "-f", "Modelfile")
    assert done.returncode == 0, done.stderr


async def test_an_empty_server_gets_a_private_model_and_continues_its_answer(own_real, fleet):
    a, b = await own_real(smol="smol"), await own_real()
    await create(a.url, "private", "Be long-winded.")
    corral = await fleet.corral(*entries(a=a, b=b), health=HEALTH)
    done = await run_corral("sync", "private", CORRAL_URL=corral.url)
    assert done.returncode == 0, done.stderr
    assert manifests(b).items() < manifests(a).items()
    assert (len(manifests(a)), len(manifests(b))) == (2, 1)

    asked = {"model": "private", "limit": 60, "options": {"temperature": 0}}
    async with corral.stream("Write a long story.", **asked) as response:
        for _ in range(5):
            await response.content.readline()
        {"a": a, "b": b}[response.headers["X-Corral-Backend"]].kill()
        assert json.loads((await response.read()).splitlines()[-1])["done"]
    assert await corral.metric("corral_continuations_total") == 1


async def test_a_server_that_was_off_ends_identical_although_corral_restarted(own_real, processes):
    a, b = [await own_real(smol="smol", changed="smol", gone="smol") for _ in range(2)]
    first = await processes.corral(backends=entries(a=a, b=b), health=HEALTH)
    b.kill()
    await eventually(lambda: "backend b is down" in first.log.read_text())
    await create(first.url, "changed", "A newer version.")
    assert (await ollama_cli(first.url, "rm", "gone")).returncode == 0
    first.kill()
    await processes.corral(backends=entries(a=a, b=b), health=HEALTH)
    await asyncio.to_thread(b.start)
    await eventually(lambda: manifests(a) == manifests(b) and len(manifests(b)) == 2, timeout=60)


@pytest.mark.parametrize("victim", ["source", "target", "corral"])
async def test_a_kill_in_mid_copy_breaks_nothing(own_real, processes, fleet, victim):
    a, b = await own_real(m="smol"), await own_real(m="mini-embed")
    settings = {"backends": entries(a=a, b=b), "health": HEALTH}
    corral, before = await processes.corral(**settings), (manifests(a), manifests(b))
    copying = asyncio.ensure_future(run_corral("sync", "--from", "a", CORRAL_URL=corral.url))
    known = set((b.models / "blobs").iterdir())
    await eventually(lambda: set((b.models / "blobs").iterdir()) - known, timeout=60)
    {"source": a, "target": b, "corral": corral}[victim].kill()
    assert (await copying).returncode == 1

    await asyncio.to_thread(a.start), await asyncio.to_thread(b.start)
    corral = await processes.corral(**settings) if victim == "corral" else corral
    await eventually(lambda: (manifests(a), manifests(b)) == before, timeout=60)
    old = await fleet.client(b.url).post("/api/embed", {"model": "m", "input": "still here"})
    assert old.status == 200
    await eventually(lambda: fleet.client(corral.url).has_states(a="up", b="up"))
    done = await run_corral("sync", "--from", "a", CORRAL_URL=corral.url)
    assert (done.returncode, manifests(b)) == (0, before[0]), done.stderr


async def test_a_copy_crosses_a_network_while_corral_listens_on_loopback(tmp_path, processes):
    binary, ip, nsenter = ollama_with_models(), program("ip"), program("nsenter")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")

    async def host():
        holder = processes.own(Process(["unshare", "--net", "sleep", "600"])).popen.pid
        own, its = (Path(f"/proc/{pid}/ns/net") for pid in ("self", holder))
        await eventually(lambda: its.readlink() != own.readlink())
        return holder, [nsenter, "--net", "--target", str(holder)]

    async def configure(enter, *commands):
        for command in ("link set lo up", *commands):
            done = await run(*enter, ip, *command.split())
            assert done.returncode == 0, done.stderr

    (_, middle), servers = await host(), []
    for n in (1, 2):
        pid, enter = await host()
        link = f"link add to{n} type veth peer name out netns {pid}"
        await configure(middle, link, f"addr add 10.9.{n}.1/24 dev to{n}", f"link set to{n} up")
        await configure(enter, f"addr add 10.9.{n}.2/24 dev out", "link set out up")
        servers.append(server := RealOllama(binary, tmp_path / str(n)))
        server.stock(mini="mini-embed")
        if n == 2:
            shutil.rmtree(server.models)
        variables = os.environ | server.variables | {"OLLAMA_HOST": "0.0.0.0"}
        processes.own(Process([*enter, binary, "serve"], env=variables))

    corral = [*middle, sys.executable, "-m", "app"]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    processes.own(Process([*corral, "serve", "10.9.1.2", "10.9.2.2"], env=variables))

    async def are_both_up():
        return (await run(*corral, "status", "--json")).stdout.count('"state": "up"') == 2

    await eventually(are_both_up, timeout=60)
    done = await run(*corral, "sync")
    assert done.returncode == 0, done.stderr
    assert manifests(servers[0]) == manifests(servers[1])
    assert (servers[1].models / LIBRARY / "mini").exists()
