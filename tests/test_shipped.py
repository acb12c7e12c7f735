"""The files that users run as they are: examples, compose files and the demo."""

import asyncio
import json
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from app import __version__
from app.settings import load_settings
from simulator.language import answer_to
from simulator.processes import ROOT, Process, free_port
from tests.support.access import identified
from tests.support.processes import program, run, run_corral

CONFIG = ROOT / "config"


def test_the_example_settings_load_with_and_without_their_comments():
    example = (CONFIG / "corral.example.yaml").read_text()
    plain = load_settings(CONFIG / "corral.example.yaml")
    Path("all.yaml").write_text(re.sub(r"(?m)^( *)# (?=\w+: +[{\d]|\w+:$| |- )", r"\1", example))
    full = load_settings(Path("all.yaml"))
    differing = {name for name, value in full if value != getattr(plain, name)}
    assert differing == {"backends", "aliases", "clients", "cluster"}, "the rest shows the defaults"


async def test_the_example_pipeline_runs(fleet):
    example = yaml.safe_load((CONFIG / "pipeline.example.yaml").read_text())
    example["pipelines"]["answer"]["steps"][1]["url"] = f"http://127.0.0.1:{free_port()}/find"
    corral = await fleet.corral(await fleet.backend("llama3.2"), **example)
    reply = await corral.chat(model="answer")
    assert (reply.answer.is_complete, reply.headers["X-Corral-Degraded"]) == (True, "default=notes")


@pytest.mark.parametrize(
    "overrides", [[], ["docker-compose.cluster.yml"], ["docker-compose.nvidia.yml"]]
)
async def test_compose_accepts_the_files_and_they_fit_corrals_settings(overrides):
    files = ["docker-compose.yml", *overrides]
    options = [word for name in files for word in ("-f", ROOT / name)]
    done = await run(program("docker-compose"), *options, "config", "--format", "json")
    assert done.returncode == 0, done.stderr
    services, network = (
        (compose := json.loads(done.stdout))["services"],
        compose["networks"]["default"],
    )
    assert services["ollama-1"]["image"] == "ollama/ollama:latest"
    assert ("deploy" in services["ollama-2"]) == ("docker-compose.nvidia.yml" in files)
    ports = [
        (p["host_ip"], p["published"]) for each in services.values() for p in each.get("ports", ())
    ]
    assert sorted(ports) == [("127.0.0.1", port) for port in ("11435", "3001", "9090")]
    mounts = [mount for each in services.values() for mount in each.get("volumes", ())]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")

    settings, host = load_settings(CONFIG / "compose" / "corral.yaml"), {"host": "127.0.0.1:11435"}
    assert {backend.url.host for backend in settings.backends} < set(services)
    assert identified(network["ipam"]["config"][0]["gateway"], host, settings).is_admin
    scraper = services["prometheus"]["networks"]["default"]["ipv4_address"]
    assert identified(scraper, host, settings).name == "prometheus"
    minutes, seconds = re.fullmatch(
        r"(\d+)m(\d+)s", services["corral"]["stop_grace_period"]
    ).groups()
    assert 60 * int(minutes) + int(seconds) > settings.timeouts.shutdown


async def test_haproxy_accepts_the_clusters_front():
    done = await run(program("haproxy"), "-c", "-f", CONFIG / "compose" / "haproxy.cfg")
    assert done.returncode == 0, done.stderr


async def test_the_image_needs_a_backend_named():
    done = await run_corral("serve", CORRAL_IMAGE="1")
    assert (done.returncode, "CORRAL_BACKENDS" in done.stderr) == (2, True)


@pytest.mark.usefixtures("processes")
async def test_the_demo_prints_a_request_that_works(fleet):
    variables = {"PYTHONPATH": str(ROOT), "CORRAL_LISTEN": f"127.0.0.1:{free_port()}"}
    demo = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "simulator.demo",
        env=os.environ | variables,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        printed = (await asyncio.wait_for(demo.stdout.readuntil(b"Ctrl-C"), 60)).decode()
        url, body = re.search(r"curl (\S+) -d '(.*)'", printed).groups()
        assert "simulated" in (await fleet.client(url).post("", body.encode())).answer.text
        corral = fleet.client(url.removesuffix("/api/generate"))
        assert (await corral.get("/corral/keys")).json["keys"]
        assert (await corral.status())["failures"]
        assert all((await corral.get("/corral/timeline")).json["backends"]["simulated-gpu"][0][:2])
    finally:
        demo.terminate()
    assert await demo.wait() == 0
    assert not Path(os.environ["XDG_DATA_HOME"]).exists(), "it left the user's own state alone"


async def test_the_wheel_serves_a_chat_from_outside_the_checkout(fleet, processes):
    """In an environment that has only the declared dependencies, each at its stated floor."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = [re.sub(r">=([\d.]+)(,<[\d.]+)?", r"==\1", each) for each in project["dependencies"]]
    Path("floors.txt").write_text("\n".join(floors))
    pip = (sys.executable, "-m", "pip", "--quiet")
    for command in (
        (sys.executable, "-m", "venv", "--without-pip", "venv"),
        (*pip, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT),
        (
            *pip,
            "--python",
            "venv",
            "install",
            "-c",
            "floors.txt",
            "--no-compile",
            f"dist/ollama_corral-{__version__}-py3-none-any.whl",
        ),
    ):
        done = await run(*command, timeout=600, PYTHONPATH="")
        assert done.returncode == 0, done.stderr

    listen, backend = f"127.0.0.1:{free_port()}", await fleet.backend()
    command = ["venv/bin/corral", "serve", backend.url, "--listen", listen]
    installed = processes.own(Process(command, env=os.environ | {"PYTHONPATH": ""}))
    await asyncio.to_thread(installed.wait_for, f"http://{listen}/readyz")
    corral = fleet.client(f"http://{listen}")
    assert (await corral.chat()).answer.text == answer_to("hi")
    assert [(await corral.get(path)).status for path in ("/corral/page.js", "/metrics")] == [
        200,
        200,
    ]
