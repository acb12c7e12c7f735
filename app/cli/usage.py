"""`corral usage`."""

import csv
import json
import sys
from typing import Annotated

import typer
from typer import Option

from app.cli.common import AsJson, Key, Url, fail, printable

_HEADINGS = ("REQUESTS", "PROMPT", "ANSWER", "OF THOSE, ESTIMATED")


def usage(
    since: Annotated[str, Option(metavar="DURATION", help="Such as 24h or 30d.")] = "7d",
    by: Annotated[
        str, Option(help="Any of client, user, model, backend, day and hour.")
    ] = "client,user",
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show who used how many requests and tokens."""
    from app.cli.remote import Remote
    from app.cli.status_view import console, table
    from app.features.batch.formats.delimited import defuse
    from app.storage.state import COUNTS

    if as_csv and as_json:
        fail("give either --csv or --json", 2)
    report = Remote(url, key).request("GET", "/corral/usage", since=since, by=by)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    dimensions = list(dict.fromkeys(by.replace(",", " ").split()))
    names = [[printable(row[name] or "") for name in dimensions] for row in report["usage"]]
    counts = [[row.get(name, 0) for name in COUNTS] for row in report["usage"]]
    rows = [*zip(names, counts, strict=True)]
    if as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([*dimensions, *COUNTS])
        writer.writerows([*map(defuse, texts), *numbers] for texts, numbers in rows)
    elif rows:
        label = ["total", *[""] * (len(dimensions) - 1)]
        rows.append((label, [*map(sum, zip(*counts, strict=True))]))
        lines = ([*texts, *(f"{each:,}" for each in numbers)] for texts, numbers in rows)
        console().print(table([*map(str.upper, dimensions), *_HEADINGS], lines))
    else:
        typer.echo(f"No usage in the last {since}.")
