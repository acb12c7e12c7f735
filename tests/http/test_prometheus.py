"""The shipped scrape settings, alert rules and dashboard, on a real Prometheus."""

import asyncio
import json
import subprocess
from pathlib import Path
from urllib.parse import quote

import yaml

from simulator.inference import Sabotage
from simulator.processes import ROOT, Process, free_port
from tests.support.processes import program, run
from tests.support.waiting import eventually

CONFIG = ROOT / "config"
KEY = {"X-Api-Key": "k"}


async def cause_a_split_a_preemption_and_a_hedge(corral, slow, fast):
    def chat(backend=None, **headers):
        pinned = {"X-Corral-Backend": backend.name} if backend else {}
        return asyncio.ensure_future(
            corral.chat(model="n", stream=False, headers=KEY | pinned | headers)
        )

    await corral.post("/api/embed", {"model": "embed", "input": ["text"] * 99}, KEY)
    await chat(fast)
    gates, sent = (slow.hold(), fast.hold()), len(slow.log) + len(fast.log)
    low = chat(fast, **{"X-Corral-Priority": "low"})
    await eventually(lambda: len(slow.log) + len(fast.log) == sent + 1)
    hedged, urgent = chat(), chat(fast)
    await eventually(lambda: len(slow.log) + len(fast.log) == sent + 3)
    gates[1].set()
    assert (await hedged).backend == fast.name
    await asyncio.gather(low, urgent)
    slow.intercept = None


async def test_promtool_accepts_the_settings_and_the_alerts_fire_when_they_should():
    for arguments in (
        ["check", "config", CONFIG / "prometheus" / "prometheus.yml"],
        ["test", "rules", ROOT / "tests" / "fixtures" / "alerts-test.yml"],
    ):
        done = await run(program("promtool"), *arguments)
        assert done.returncode == 0, done.stdout + done.stderr


async def test_every_dashboard_query_has_data_with_keys_on(fleet, processes):
    a = await fleet.backend(tokens_per_second=2000)
    pair = await fleet.pair("embed", "n")
    (empty := await fleet.backend()).library.models.clear()
    corral = await fleet.corral(
        a,
        empty,
        *(each.entry(slots=1) for each in pair),
        clients=[
            {"name": "app", "key": "k"},
            {"name": "prometheus", "networks": ["127.0.0.1"], "models": []},
        ],
        aliases={"helper": {"target": "absent", "fallback": ["m"]}},
        pipelines={"p": {"steps": [{"name": "only", "model": "m"}]}},
    )
    scrape = {"job_name": "corral", "static_configs": [{"targets": [corral.url[7:]]}]}
    settings = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [scrape]}
    Path("prometheus.yml").write_text(yaml.dump(settings))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    server = Process([*command, f"--web.listen-address={address}"], stderr=subprocess.DEVNULL)
    processes.own(server).wait_for(f"http://{address}/-/ready")
    prometheus = fleet.client(f"http://{address}")

    panels = json.loads((CONFIG / "grafana" / "dashboard.json").read_text())["panels"]
    unanswered = {target["expr"] for panel in panels for target in panel["targets"]}

    async def traffic_then_queries():
        await cause_a_split_a_preemption_and_a_hedge(corral, *pair)
        for model, crash_after in (("m", 0), ("helper", 3), ("p", 3)):
            a.inference.sabotage = Sabotage("crash", crash_after)
            await corral.chat(model=model, headers=KEY)
        for query in list(unanswered):
            asked = quote(query.replace("$__rate_interval", "1m"))
            results = (await prometheus.get(f"/api/v1/query?query={asked}")).json["data"]["result"]
            if any(result["value"][1] != "NaN" for result in results):
                unanswered.remove(query)
        return not unanswered

    await eventually(traffic_then_queries, timeout=60)
    metrics = (await corral.get("/metrics")).body
    checked = subprocess.run([program("promtool"), "check", "metrics"], input=metrics, check=False)
    assert checked.returncode == 0
