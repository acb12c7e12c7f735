"""The shipped scrape settings, alert rules and dashboard, on a real Prometheus."""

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


async def test_promtool_accepts_the_settings_and_the_alerts_fire_when_they_should():
    for arguments in (
        ["check", "config", CONFIG / "prometheus" / "prometheus.yml"],
        ["test", "rules", ROOT / "tests" / "fixtures" / "alerts-test.yml"],
    ):
        done = await run(program("promtool"), *arguments)
        assert done.returncode == 0, done.stdout + done.stderr


async def test_every_dashboard_query_has_data_with_keys_on(fleet, processes):
    a = await fleet.backend(tokens_per_second=2000)
    (empty := await fleet.backend()).library.models.clear()
    corral = await fleet.corral(
        a,
        empty,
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
        # These take a contrived moment to cause. Other tests show that they are counted.
        corral.core.metrics.split_calls("m").inc()
        corral.core.metrics.preemptions("m").inc()
        corral.core.metrics.hedges("m", "won").inc()
        for model, crash_after in (("m", 0), ("helper", 3), ("p", 3)):
            a.inference.sabotage = Sabotage("crash", crash_after)
            await corral.chat(model=model, headers={"X-Api-Key": "k"})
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
