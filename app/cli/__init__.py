"""The `corral` command. Each command imports what it needs itself, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from app import __version__
from app.cli import (
    backup,
    batch,
    connect,
    conversations,
    keys,
    machines,
    maintenance,
    requests,
    running,
    status,
    sync,
    usage,
)

cli = typer.Typer(
    help="Makes several Ollama servers behave as one.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    running.serve,
    running.check,
    status.status,
    connect.connect,
    requests.requests,
    usage.usage,
    batch.batch,
    sync.sync,
    machines.pause,
    machines.resume,
    machines.wake,
    machines.drain,
    machines.undrain,
    maintenance.pin,
    maintenance.reload,
    maintenance.restart,
    maintenance.key,
    backup.backup,
):
    cli.command()(command)
cli.add_typer(keys.cli, name="keys")
cli.add_typer(conversations.cli, name="conversations")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"corral {__version__}")
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has every letter
    cli(prog_name="corral")
