"""`corral batch`."""

import json
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from app.cli.common import Key, Url, fail, printable, run_async, warn

if TYPE_CHECKING:
    from app.features.batch.batch import Batch
    from app.features.batch.progress import Progress

SOME_FAILED, STOPPED, INTERRUPTED = 1, 2, 130


def batch(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="CSV, TSV, Excel or JSON Lines.")],
    model: Annotated[str, Option(help="A model, alias or pipeline.")],
    output: Annotated[Path, Option(metavar="FILE", help="Ends in .csv, .tsv, .xlsx or .jsonl.")],
    column: Annotated[str | None, Option(metavar="NAME", help="Send this column's text.")] = None,
    prompt: Annotated[
        str | None, Option(metavar="TEMPLATE", help='Or send this, as in {{ row["Title"] }}.')
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="Taken literally.")] = None,
    format: Annotated[str | None, Option(metavar="json|SCHEMA_FILE", help="Ask for JSON.")] = None,
    temperature: Annotated[float | None, Option(min=0, max=100)] = None,
    seed: int | None = None,
    think: Annotated[
        bool | None, Option("--think/--no-think", help="[default: the model's own]")
    ] = None,
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Any Ollama option; repeatable.")
    ] = None,
    backend: Annotated[
        list[str] | None, Option(metavar="URL", help="Use this Ollama, with no Corral; repeatable.")
    ] = None,
    sheet: Annotated[str | None, Option(help="Of a workbook that has several.")] = None,
    delimiter: Annotated[str | None, Option(help="[default: detected]")] = None,
    encoding: Annotated[str | None, Option(help="[default: detected]")] = None,
    no_header: Annotated[bool, Option("--no-header", help="The columns are 1, 2, ...")] = False,
    wait: Annotated[bool, Option("--wait", help="Outlast an outage of any length.")] = False,
    partial: Annotated[
        bool, Option("--partial", help="Write the answers so far, and ask nothing.")
    ] = False,
    keep_dialect: Annotated[
        bool, Option("--keep-dialect", help="Write CSV with the input's separator and BOM.")
    ] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Run every row of a table through the fleet. The same command carries on after a stop."""
    from app.features.batch.batch import Batch
    from app.features.batch.job import Job
    from app.features.batch.progress import Progress
    from app.features.batch.table import BatchError, ReadOptions
    from app.protocol.options import check_options
    from app.settings import SettingsError
    from app.settings.fields import check_model
    from app.settings.templates import TemplateError

    if (column is None) == (prompt is None):
        fail("give either --column or --prompt", STOPPED)
    named = {"temperature": temperature, "seed": seed}
    options = dict(map(_option, option or ())) | {k: v for k, v in named.items() if v is not None}
    as_option = options.pop("think", None)  # Ollama takes it beside the options, not among them
    if not isinstance(as_option, bool | str | None):
        fail("--option think takes true, false, or a level such as low", STOPPED)
    progress = Progress()
    try:
        job = Job(
            check_model(model),
            column,
            prompt,
            system,
            _format(format),
            check_options(options),
            as_option if think is None else think,
        )
        reading = ReadOptions(job.columns_read(), sheet, delimiter, encoding, warn, not no_header)
        work = Batch(file, output, job, reading, keep_dialect)
        if partial:
            work.write_so_far(progress)
        else:
            run_async(_run(work, progress, backend, url, key, warn if wait else None))
    except TemplateError as error:
        fail(f"--prompt: {error}", STOPPED)
    except OSError as error:
        fail(f"{error.filename or output}: {error.strerror}", STOPPED)
    except (BatchError, SettingsError, ValueError) as error:
        fail(printable(error) + _what_is_kept(progress), STOPPED)
    except KeyboardInterrupt:
        fail("stopped" + _what_is_kept(progress), INTERRUPTED)
    typer.echo(printable(f"{progress.summary()}\nWrote {output}"))
    raise typer.Exit(SOME_FAILED if progress.answered < progress.total else 0)


async def _run(
    work: "Batch",
    progress: "Progress",
    backends: list[str] | None,
    url: str | None,
    key: str | None,
    on_waiting: Callable[[str], None] | None,
) -> None:
    from app.boot.core import Core
    from app.cli.remote import locate
    from app.features.batch.fleets import Fleet, LocalRelay, RunningCorral
    from app.fleet.status import fleet_status
    from app.runtime.services import running
    from app.settings import load_settings
    from app.settings.schema import LogSettings
    from app.telemetry.logs import configure_logs
    from app.upstream.client import Client

    async with AsyncExitStack() as stack:
        if backends:
            configure_logs(LogSettings(level="warning"))
            settings = load_settings(backends=backends)
            queue = settings.queue.model_copy(update={"outage_grace": 0})  # the batch itself waits
            core = Core(settings.model_copy(update={"queue": queue}))
            await stack.enter_async_context(running(core.services))
            fleet: Fleet = LocalRelay(
                core.entry, lambda: fleet_status(core.scheduler, core.problems)
            )
        else:
            stack.push_async_callback((client := Client()).close)
            fleet = RunningCorral(client, *locate(url, key))
        await work.run(fleet, progress, on_waiting)


def _what_is_kept(progress: "Progress") -> str:
    if not progress.total:
        return ""
    kept = f"{progress.answered:,} of {progress.total:,} rows are kept"
    return f"\n{kept}; the same command carries on. With --partial it writes them."


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        fail(f"--option {text!r}: expected NAME=VALUE, as in num_predict=8", STOPPED)
    parsed: Any = value
    with suppress(ValueError):
        parsed = json.loads(value)
    if name.strip() == "think" and value.lower() in ("true", "false"):
        parsed = value.lower() == "true"
    is_one_stop = name.strip() == "stop" and not isinstance(parsed, list)
    return name.strip(), [value] if is_one_stop else parsed


def _format(given: str | None) -> str | dict[str, Any] | None:
    from app.settings.files import read_text

    if given is None or given.lower() == "json":
        return given and "json"
    try:
        schema = json.loads(read_text(Path(given)))
    except ValueError as error:
        fail(f"{given} is not valid JSON: {error}", STOPPED)
    if not isinstance(schema, dict):
        fail(f"{given} must hold a JSON Schema, which is an object", STOPPED)
    return schema
