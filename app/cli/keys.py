"""`corral keys`."""

import json
from typing import Annotated, Any
from urllib.parse import quote

import typer
from typer import Option

from app.cli.common import Key, Url, printable, warn

cli = typer.Typer(
    help="Add, list and revoke keys, which take effect at once.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The client's name in logs and usage.")]
Limit = Annotated[int | None, Option(metavar="N")]
_LIMITS = ("max_concurrent", "requests_per_minute", "tokens_per_day")


@cli.command()
def add(
    name: Name,
    expires: Annotated[str | None, Option(metavar="DURATION", help="Such as 90d.")] = None,
    admin: Annotated[bool, Option("--admin")] = False,
    models: Annotated[str | None, Option(metavar="GLOBS", help="Such as llama3.2,qwen3:*.")] = None,
    priority: Annotated[str | None, Option(metavar="high|normal|low")] = None,
    max_concurrent: Limit = None,
    requests_per_minute: Limit = None,
    tokens_per_day: Limit = None,
    user_header: Annotated[
        str | None, Option(metavar="HEADER", help="Names the user of each request.")
    ] = None,
    user_max_concurrent: Limit = None,
    user_requests_per_minute: Limit = None,
    user_tokens_per_day: Limit = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Make a key, and print it this once."""
    from app.cli.remote import Remote

    own = (max_concurrent, requests_per_minute, tokens_per_day)
    per_user = (user_max_concurrent, user_requests_per_minute, user_tokens_per_day)
    body = {
        "name": name,
        "expires": expires,
        "admin": admin,
        "models": models,
        "priority": priority,
        **dict(zip(_LIMITS, own, strict=True)),
        "user_header": user_header,
        "per_user": dict(zip(_LIMITS, per_user, strict=True)),
    }
    added = Remote(url, key).request("POST", "/corral/keys", body)
    typer.echo(added["key"])
    warn(f"this key is shown only this once. {added.get('warning', '')}".strip())


@cli.command("list")
def list_keys(
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show the stored keys' names, limits, expiry and last use."""
    from app.cli.remote import Remote
    from app.cli.status_view import console, table

    listed = Remote(url, key).request("GET", "/corral/keys")
    if as_json:
        typer.echo(json.dumps(listed, indent=2))
        return
    rows = [
        [each["name"], _rights(each), each["expires"] or "never", each["last_used"] or "never"]
        for each in listed["keys"]
    ]
    console().print(table(["NAME", "RIGHTS AND LIMITS", "EXPIRES", "LAST USED"], rows))


@cli.command()
def revoke(name: Name, url: Url = None, key: Key = None) -> None:
    """Revoke a key."""
    from app.cli.remote import Remote

    Remote(url, key).request("DELETE", f"/corral/keys/{quote(name, safe='')}")
    typer.echo(f"The key of {printable(name)} no longer works.")


def _rights(key: dict[str, Any]) -> str:
    rights = ["admin"] if key["admin"] else []
    if key["priority"] != "normal":
        rights.append(f"{key['priority']} priority")
    if key["models"] != ["*"]:
        rights.append(" ".join(key["models"]) or "no models")
    for limits, whose in ((key, ""), (key["per_user"], " for each user")):
        rights += [f"{name} {limits[name]:,}{whose}" for name in _LIMITS if limits[name]]
    return ", ".join(rights)
