"""`corral sync`."""

from typing import Annotated

import typer
from typer import Option

from app.cli.common import Key, Url, printable


def sync(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="[default: all]")
    ] = None,
    to: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this backend; repeatable.")
    ] = None,
    source: Annotated[
        str | None, Option("--from", metavar="NAME", help="The backend whose version is meant.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and its size.")] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Give backends the models that they lack or hold in an older version."""
    from rich import progress
    from rich.console import Console
    from rich.filesize import decimal

    from app.cli.remote import Remote

    body = {"models": models, "to": to, "from": source, "dry_run": dry_run}
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    console, copies, size = Console(stderr=True), 0, 0
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task, layers = bar.add_task("", visible=False), dict[str, int]()
        for line in Remote(url, key).stream("/corral/sync", body):
            if "digest" in line:
                layers[line["digest"]] = line.get("completed", 0)
                bar.update(task, completed=sum(layers.values()))
            elif "size" in line:
                copies += len(line["to"])
                size += line["size"] * len(line["to"])
                layers.clear()
                print(printable(f"{line['status']} ({decimal(line['size'])})"), flush=True)
                bar.reset(task, total=line["size"], visible=not dry_run)
            elif line["status"] != "success":
                print(printable(line["status"]), flush=True)
    counted = f"{copies} {'copy' if copies == 1 else 'copies'} {'to make' if dry_run else 'made'}"
    typer.echo(f"{counted}, of up to {decimal(size)}." if copies else "There is nothing to copy.")
