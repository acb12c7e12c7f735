"""`corral requests`."""

import csv
import json
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from app.cli.common import Key, Url, fail, printable, warn

if TYPE_CHECKING:
    from app.cli.remote import Remote

Row = dict[str, Any]
_SHOWN = 30
_PARTS = ("queue", "wake", "load", "reading", "writing", "retry")
_COLUMNS = (
    *("id", "time", "client", "user", "model", "backend", "path", "step", "status", "outcome"),
    *("seconds", *(f"{each}_seconds" for each in _PARTS), "first_token_seconds"),
    *("prompt_tokens", "answer_tokens", "context", "truncated", "degraded", "error", "cause"),
)


def requests(
    id: Annotated[str | None, typer.Argument(help="As in X-Request-Id, and the log.")] = None,
    since: Annotated[
        str | None, Option(metavar="T", help="An age, such as 2h, or a time: 'yesterday 15:00'.")
    ] = None,
    until: Annotated[str | None, Option(metavar="T")] = None,
    client: Annotated[str | None, Option(metavar="NAME")] = None,
    user: Annotated[str | None, Option(metavar="NAME")] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="For an alias, its target.")] = None,
    failed: Annotated[bool, Option("--failed", help="Only those with no whole answer.")] = False,
    slowest: Annotated[bool, Option("--slowest", help="The slowest first.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print all of them as CSV.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print all of them as JSON.")] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show past requests, and where their time went."""
    from app.cli.remote import Remote

    if as_csv and as_json:
        fail("give either --csv or --json", 2)
    query: Row = {"id": id, "since": _moment("since", since), "until": _moment("until", until)}
    query |= {"client": client, "user": user, "model": model, "failed": failed, "slowest": slowest}
    remote = Remote(url, key)
    rows = _fetch(remote, query | {"limit": 1000 if as_csv or as_json else _SHOWN + 1})
    if as_json:
        typer.echo(json.dumps({"requests": [*rows]}, indent=2))
    elif as_csv:
        _write_csv(rows)
    elif not (first := [*map(_without_newlines, islice(rows, _SHOWN + 1))]):
        is_off = not remote.request("GET", "/corral/status")["keeps_history"]
        text = "none are kept, as state.history_max_age is 0" if is_off else "no request matches"
        fail(text) if id else typer.echo(f"{text[0].upper()}{text[1:]}.")
    elif id:
        typer.echo(printable("\n\n".join(map(_story, first))))
    else:
        _print_table(first[:_SHOWN])
        if len(first) > _SHOWN:
            warn("there are more; narrow it with --since and --until, or use --csv")


def _moment(name: str, text: str | None) -> str | None:
    """Here, since Corral's machine may be in another time zone."""
    from app.settings.units import parse_moment

    try:
        return (
            text
            and datetime.fromtimestamp(max(parse_moment(text, time.time()), 0), UTC).isoformat()
        )
    except ValueError as error:
        fail(f"--{name}: {error}", 2)


def _fetch(remote: "Remote", query: Row) -> Iterator[Row]:
    page = None
    while True:
        reply = remote.request("GET", "/corral/requests", page=page, **query)
        yield from reply["requests"]
        if not (page := reply["next"]):
            return


def _without_newlines(row: Row) -> Row:
    """A model's name could otherwise pass for a line of Corral's own."""
    return {k: v.replace("\n", " ") if isinstance(v, str) else v for k, v in row.items()}


def _write_csv(rows: Iterator[Row]) -> None:
    from app.features.batch.formats.delimited import defuse

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for row in rows:
        cells = map(row.__getitem__, _COLUMNS)
        writer.writerow(defuse(printable(e)) if isinstance(e, str) else e for e in cells)


def _print_table(rows: list[Row]) -> None:
    from app.cli.status_view import console, table

    lines = (
        [_began(e), e["id"], _who(e), _what(e), e["status"], f"{e['seconds']:.1f}", e["cause"]]
        for e in rows
    )
    console().print(table(["BEGAN", "ID", "CLIENT", "MODEL", "STATUS", "SECONDS", "WHY"], lines))


def _story(row: Row) -> str:
    what = f"step {row['step']}" if row["step"] else row["path"]
    lines = [
        f"{row['id']}: {what} for {row['model'] or 'no model'}, from {_who(row)}, at {_began(row)}",
        f"Status {row['status']} after {row['seconds']:.2f} s: {row['cause']}",
        *(
            f"  {part:8}{row[f'{part}_seconds']:9.2f} s"
            for part in _PARTS
            if row[f"{part}_seconds"]
        ),
    ]
    if row["prompt_tokens"]:
        context = f", in a context of {row['context']:,}" if row["context"] else ""
        lines.append(
            f"{row['prompt_tokens']:,} tokens read, {row['answer_tokens']:,} written{context}"
        )
    for number, each in enumerate(row["attempts"], 1):
        ending = f": it {each['cause']}" if each["cause"] else ""
        lines.append(f"Attempt {number}, {each['seconds']:.2f} s on {each['backend']}{ending}")
    return "\n".join(lines)


def _began(row: Row) -> str:
    return f"{datetime.fromisoformat(row['time']).astimezone():%Y-%m-%d %H:%M:%S}"


def _what(row: Row) -> str:
    """A pipeline's steps have its ID."""
    return f"{row['model']} (step {row['step']})" if row["step"] else str(row["model"])


def _who(row: Row) -> str:
    return f"{row['user']} ({row['client']})" if row["user"] else str(row["client"])
