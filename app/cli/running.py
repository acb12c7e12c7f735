"""`corral serve` and `corral check`."""

import gc
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from app.cli.common import Config, fail, printable, run_async

if TYPE_CHECKING:
    from app.boot.core import Core
    from app.settings import Settings

Backends = Annotated[
    list[str] | None,
    typer.Argument(metavar="[URL]...", help="Your servers. [default: 127.0.0.1:11434]"),
]
Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="[default: 127.0.0.1:11435]")]
Strategy = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="least-inflight (the default), fastest or weighted."),
]


def serve(
    backends: Backends = None,
    config: Config = None,
    listen: Listen = None,
    strategy: Strategy = None,
) -> None:
    """Run the proxy."""
    gc.disable()  # until it listens: scanning what the imports make delays the start
    from app.boot import main
    from app.settings import SettingsError, load_settings
    from app.settings.guard import SourceGuard

    load = partial(load_settings, config, backends or (), listen, strategy, SourceGuard())
    try:
        run_async(main.serve(load))
    except SettingsError as error:
        fail(error, 2)


def check(backends: Backends = None, config: Config = None) -> None:
    """Validate the settings and probe each backend."""
    from app.cli.status_view import sync_advice
    from app.settings import SettingsError, load_settings

    try:
        settings = load_settings(config, backends or ())
        status, problems = run_async(_inspect(settings))
    except SettingsError as error:
        fail(error, 2)
    if settings.model_fields_set or config:
        typer.echo("The settings are valid.")
    else:
        typer.echo("These are the default settings. To check a file, name it with --config.")
    for backend in status["backends"]:
        if backend["state"] == "up":
            models = ", ".join(model["name"] for model in backend["models"]) or "no models"
            typer.echo(printable(f"{backend['name']}: up, {backend['server']}: {models}"))
            for advice in sync_advice(backend):
                typer.echo(printable(f"  {advice}"))
        elif backend["asleep"] or backend["paused"]:
            typer.echo(printable(f"{backend['name']}: {'asleep' if backend['asleep'] else 'off'}"))
    for warning in settings.warnings + status["warnings"]:
        typer.echo(printable(f"Warning: {warning}"))
    if problems:
        fail(printable("\ncorral: ".join(problems)))


async def _inspect(settings: "Settings") -> tuple[dict[str, Any], list[str]]:
    from app.boot.core import Core
    from app.fleet.diagnosis import diagnose
    from app.fleet.placement import lacked_by
    from app.fleet.status import fleet_status
    from app.runtime.services import running
    from app.telemetry.logs import log

    log.disabled = True  # what it would say is printed in order instead
    core = Core(settings)
    async with running(each for each in core.services if each is not core.pauses):  # it unloads
        await core.membership.discover()
        await core.monitor.settle()
        trouble = await _read_state(settings, core)
        for model in [*core.pool.holders]:
            await core.templates.lacking(model)
        status = fleet_status(core.scheduler, core.problems)
        problems = list(diagnose(core.pool, settings))
        for entry in status["backends"]:
            entry["lacks"] = lacked_by(core.pool.backends[entry["name"]], core.pool)
    if settings.cluster.url and (cause := await _check_cluster(settings.cluster.url)):
        trouble = f"the store at cluster.url cannot be used: {cause}"
    return status, [*problems, *filter(None, [trouble])]


async def _read_state(settings: "Settings", core: "Core") -> str:
    """Returns why it cannot be read, if it cannot."""
    from app.boot.proxy import open_state
    from app.features.sync.intentions import Intentions
    from app.storage.state import StateError

    state = open_state(settings)
    try:
        await state.documents("keys")
        await Intentions(state, core.scheduler, core.monitor, nullcontext).refresh()
    except StateError as error:
        return str(error)
    finally:
        await state.close()
    return ""


async def _check_cluster(url: str) -> str:
    from app.cluster.sync import ClusterSync

    sync = ClusterSync(url)
    try:
        return await sync.check()
    finally:
        await sync.stop()
