"""The reference pages list all that exists, and their links and examples hold."""

import re
from pathlib import Path

import pytest
import typer

from app.cli import cli
from app.protocol.faults import NOBODYS_FAULT, Fault
from app.protocol.routes import ROUTES
from app.settings import BackendSettings, Settings, load_settings, schema
from app.settings.fields import Section
from app.settings.pipelines import PipelineSettings, StepSettings
from simulator.processes import ROOT
from tests.support.certificates import self_signed

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
SOURCE = "".join(path.read_text() for path in (ROOT / "app").rglob("*.py"))


def missing(names, page):
    assert names
    return [
        name for name in names if not re.search(rf"[` ]{name}[`:]", PAGES[ROOT / "docs" / page])
    ]


def test_every_setting():
    names = []
    for name, field in Settings.model_fields.items():
        inner = type(field.default).model_fields if isinstance(field.default, Section) else None
        names += [f"{name}.{key}" for key in inner] if inner else [name]
    for entry in (BackendSettings, schema.AliasSettings, schema.ClientSettings):
        names += entry.model_fields
    assert missing(names, "settings.md") == []
    assert (
        missing([*PipelineSettings.model_fields, *StepSettings.model_fields], "pipelines.md") == []
    )


async def test_every_route_header_and_metric(fleet):
    corral = await fleet.corral(await fleet.backend())
    paths = [route.path for route in ROUTES] + [
        *(await corral.get("/corral/openapi.json")).json["paths"]
    ]
    assert missing([re.sub(r"\*|{\w+}", "[A-Z]+", path) for path in paths], "http.md") == []
    assert missing({name.title() for name in re.findall(r"x-corral-\w+", SOURCE)}, "http.md") == []
    metrics = re.findall(r"# TYPE (corral_\w+)", (await corral.get("/metrics")).body.decode())
    faults = [fault.value for fault in Fault if fault not in NOBODYS_FAULT]
    assert missing(metrics + faults, "monitoring.md") == []


def test_every_command():
    manual = "".join(PAGES.values())
    names = typer.main.get_command(cli).commands
    assert [name for name in names if not re.search(rf"(corral |`){name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere_and_settings_examples_load(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        linked = (page.parent / target).resolve() if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    for example in re.findall(r"(?s)```yaml\n(.*?)```", PAGES[page]):
        Path("example.yaml").write_text(example)
        if "server.crt" in example:
            self_signed()
        assert load_settings(Path("example.yaml")) != Settings()
