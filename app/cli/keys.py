"""`corral keys`."""

import json
from typing import Annotated, Any

import typer
from typer import Option

from app.cli.common import AsJson, Key, Url, fail, printable, warn

cli = typer.Typer(
    help="Add, list, change and revoke keys, which take effect at once.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The client's name in logs and usage.")]
Expires = Annotated[str | None, Option(metavar="DURATION", help="Such as 90d, or never.")]
Models = Annotated[str | None, Option(metavar="GLOBS", help="Such as llama3.2,qwen3:*.")]
Owns = Annotated[list[str] | None, Option(metavar="BACKEND", help="It may pause and wake this.")]
Priority = Annotated[str | None, Option(metavar="high|normal|low")]
Limit = Annotated[str | None, Option(metavar="N")]
UserHeader = Annotated[str | None, Option(metavar="HEADER", help="Names the user of each request.")]
JwtSecret = Annotated[str | None, Option(metavar="SECRET", help="Or Open WebUI signs with this.")]
_LIMITS = ("max_concurrent", "requests_per_minute", "tokens_per_day")


@cli.command()
def add(
    context: typer.Context,
    name: Name,
    expires: Expires = None,
    admin: Annotated[bool, Option("--admin")] = False,
    owns: Owns = None,
    models: Models = None,
    priority: Priority = None,
    max_concurrent: Limit = None,
    requests_per_minute: Limit = None,
    tokens_per_day: Limit = None,
    user_header: UserHeader = None,
    user_jwt_secret: JwtSecret = None,
    user_max_concurrent: Limit = None,
    user_requests_per_minute: Limit = None,
    user_tokens_per_day: Limit = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Make a key, and print it this once."""
    from app.cli.remote import Remote

    added = Remote(url, key).request("POST", "/corral/keys", {"name": name} | _given(context))
    typer.echo(added["key"])
    warn(f"this key is shown only this once. {added.get('warning', '')}".strip())
    warn("for a client's set-up with it, run `corral connect CLIENT --key KEY`")


@cli.command("set")
def change(
    context: typer.Context,
    name: Name,
    expires: Expires = None,
    admin: Annotated[bool | None, Option("--admin/--no-admin")] = None,
    owns: Owns = None,
    models: Models = None,
    priority: Priority = None,
    max_concurrent: Limit = None,
    requests_per_minute: Limit = None,
    tokens_per_day: Limit = None,
    user_header: UserHeader = None,
    user_jwt_secret: JwtSecret = None,
    user_max_concurrent: Limit = None,
    user_requests_per_minute: Limit = None,
    user_tokens_per_day: Limit = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Change a key's limits or expiry, and keep the key. The value `none` removes one."""
    from app.cli.remote import Remote, path_segment

    if not (changes := _given(context)):
        fail("name something to change, such as --expires 90d", 2)
    row = Remote(url, key).request("PATCH", f"/corral/keys/{path_segment(name)}", changes)
    _print_keys([row])


@cli.command("list")
def list_keys(
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show the stored keys' names, limits, expiry and last use."""
    from app.cli.remote import Remote

    listed = Remote(url, key).request("GET", "/corral/keys")
    if as_json:
        typer.echo(json.dumps(listed, indent=2))
    else:
        _print_keys(listed["keys"])


@cli.command()
def revoke(name: Name, url: Url = None, key: Key = None) -> None:
    """Revoke a key."""
    from app.cli.remote import Remote, path_segment

    Remote(url, key).request("DELETE", f"/corral/keys/{path_segment(name)}")
    typer.echo(f"The key of {printable(name)} no longer works.")


def _given(context: typer.Context) -> dict[str, Any]:
    """The options that were given, as the routes take them."""
    body: dict[str, Any] = {}
    for name, value in context.params.items():
        if value in (None, (), []) or name in ("name", "url", "key"):
            continue
        value = None if value in ("none", "never", ("none",), ["none"]) else value
        if name.startswith("user_") and (limit := name.removeprefix("user_")) in _LIMITS:
            body.setdefault("per_user", {})[limit] = value
        else:
            body[name] = value
    return body


def _print_keys(keys: list[dict[str, Any]]) -> None:
    from app.cli.status_view import console, table

    rows = [
        [each["name"], _rights(each), each["expires"] or "never", each["last_used"] or "never"]
        for each in keys
    ]
    console().print(table(["NAME", "RIGHTS AND LIMITS", "EXPIRES", "LAST USED"], rows))


def _rights(key: dict[str, Any]) -> str:
    rights = ["admin"] if key["admin"] else []
    rights += [f"owns {each}" for each in key.get("owns", ())]
    if key["priority"] != "normal":
        rights.append(f"{key['priority']} priority")
    if key["models"] != ["*"]:
        rights.append(" ".join(key["models"]) or "no models")
    for limits, whose in ((key, ""), (key["per_user"], " for each user")):
        rights += [f"{name} {limits[name]:,}{whose}" for name in _LIMITS if limits[name]]
    return ", ".join(rights)
