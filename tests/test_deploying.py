"""HTTPS, and the files for systemd and nginx."""

import asyncio
import json
import re
import signal
import ssl
import sys
from pathlib import Path

import aiohttp
import pytest

from simulator.answers import Answer, body_for
from simulator.inference import Sabotage
from simulator.processes import ROOT, Process, free_port
from tests.support.certificates import self_signed
from tests.support.processes import program, run, run_corral
from tests.support.waiting import eventually

CONFIG = ROOT / "config"


async def test_a_reload_takes_up_a_renewed_certificate_and_refuses_a_broken_one(processes, fleet):
    (cert, key), port = self_signed(), free_port()
    old = Path("old.crt")
    old.write_bytes(cert.read_bytes())
    url, a = f"https://127.0.0.1:{port}", await fleet.backend()
    await processes.corral(backends=[a.url], listen=port, tls={"cert": str(cert), "key": str(key)})

    async def command(name, trusted):
        return await run_corral(name, CORRAL_URL=url, CORRAL_CA=str(trusted))

    assert "set CORRAL_CA" in (await command("status", "")).stderr
    key.write_text("half written")
    assert "PEM" in (await command("reload", old)).stderr
    self_signed(kind="rsa")
    assert (await command("reload", old)).returncode == 0
    assert [(await command("status", each)).returncode for each in (old, cert)] == [1, 0]


async def test_systemd_accepts_the_unit():
    unit = CONFIG / "systemd" / "corral.service"
    done = await run(program("systemd-analyze"), "verify", "--man=no", unit)
    assert (done.returncode, done.stderr) == (0, "")


async def test_behind_nginx_large_bodies_pass_tokens_flow_and_nobody_is_an_admin(fleet, processes):
    a, (cert, key), port = await fleet.backend(), self_signed(), free_port()
    corral = await fleet.corral(a, trusted_proxies=["127.0.0.1"], admin_networks=["127.0.0.1"])
    site = (CONFIG / "nginx" / "corral.conf").read_text()
    for shipped, here in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/ssl/corral.crt": cert,
        "/etc/ssl/corral.key": key,
        "http://127.0.0.1:11435": corral.url,
    }.items():
        site = site.replace(shipped, str(here))
    folders = "".join(
        f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    Path("nginx.conf").write_text(f"{main} http {{ access_log off; {folders}\n{site} }}")
    nginx = [program("nginx"), "-p", Path.cwd(), "-c", "nginx.conf", "-e", "stderr"]
    url = f"https://127.0.0.1:{port}"
    await asyncio.to_thread(processes.own(Process(nginx)).wait_for, f"{url}/readyz")

    outside = aiohttp.TCPConnector(
        ssl=ssl.create_default_context(cafile=cert), local_addr=("127.0.0.2", 0)
    )
    async with aiohttp.ClientSession(url, connector=outside) as session:
        with pytest.warns(ResourceWarning, match="large body"):
            large = await session.post("/api/chat", json=body_for("/api/chat", "x" * 2**21))
        assert Answer(await large.read()).is_complete
        a.inference.sabotage = Sabotage("stall", after_tokens=1)
        async with session.post("/api/chat", json=body_for("/api/chat")) as stream:
            assert b'"done":false' in await stream.content.readline()
        async with session.post(
            "/corral/reload", headers={"X-Forwarded-For": "127.0.0.1"}
        ) as reply:
            assert reply.status == 403
    settings = corral.core.settings.current
    assert "proxy_read_timeout 65m" in site
    assert settings.queue.timeout + settings.timeouts.first_byte < 65 * 60


@pytest.mark.parametrize("size", [40_000, 2_000_000])
async def test_behind_haproxy_a_replica_that_stops_refuses_nobody(fleet, processes, replicas, size):
    a, port = await fleet.backend(slots=16), free_port()
    stopping, staying = await replicas(2, a.entry(slots=16), trusted_proxies=["127.0.0.1"])
    shipped = (
        (CONFIG / "compose" / "haproxy.cfg").read_text().replace(":11435\n", f"127.0.0.1:{port}\n")
    )
    template, checks = re.search(r"server-template .* (check .*) resolvers .*", shipped).group(0, 1)
    servers = (f"server r{n} {each.url[7:]} {checks}" for n, each in enumerate((stopping, staying)))
    Path("haproxy.cfg").write_text(
        re.sub(r"resolvers docker\n.*\n", "", shipped.replace(template, "\n  ".join(servers)))
    )
    haproxy = processes.own(Process([program("haproxy"), "-db", "-f", "haproxy.cfg"]))
    await asyncio.to_thread(haproxy.wait_for, f"http://127.0.0.1:{port}/readyz")
    front, a.inference.sabotage = fleet.client(f"http://127.0.0.1:{port}"), Sabotage("stall", 1)

    async with stopping.stream():  # which keeps it stopping
        stopping.process.signal(signal.SIGTERM)
        statuses = set()

        async def has_stopped_taking_work():
            statuses.update(each.status for each in await front.chats(4, padding="x" * size))
            return (await stopping.get("/api/version")).status == 503

        await eventually(has_stopped_taking_work)
        await has_stopped_taking_work()
    assert statuses == {200}


@pytest.mark.parametrize("can_write", [True, False], ids=["flags", "read-only"])
async def test_the_images_health_check_follows_the_port_and_tls(
    fleet, processes, monkeypatch, tmp_path, can_write
):
    check = json.loads(re.search(r"CMD (\[\"python.*)", (ROOT / "Dockerfile").read_text())[1])
    monkeypatch.setenv("CORRAL_IMAGE", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    tls = dict(zip(("cert", "key"), map(str, self_signed()), strict=True))
    corral = await processes.corral(backends=[(await fleet.backend()).url], tls=tls)
    if not can_write:
        Path("corral-address").unlink()
        monkeypatch.setenv("CORRAL_CONFIG", str(corral.config))
    assert (await run(sys.executable, *check[1:])).returncode == 0
    corral.kill()
    assert (await run(sys.executable, *check[1:])).returncode == 1
