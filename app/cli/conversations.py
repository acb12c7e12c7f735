"""`corral conversations`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.common import AsJson, Config, Key, Url, fail, printable, run_async, to_the_minute

if TYPE_CHECKING:
    from app.settings import Settings

cli = typer.Typer(help="List, show, delete and prune stored conversations.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="ID")]
Client = Annotated[str | None, typer.Option(help="Whose; only an admin may name another client.")]


@cli.command("list")
def list_conversations(
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 50,
    before: Annotated[int | None, typer.Option(help="Where the previous page ended.")] = None,
    client: Client = None,
    as_json: AsJson = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """List conversations, latest first."""
    from app.cli.remote import Remote
    from app.cli.status_view import console, table

    page = Remote(url, key).request("GET", _path(), limit=limit, before=before, client=client)
    if as_json:
        typer.echo(json.dumps(page, indent=2))
        return
    keys = ("id", "client", "model", "turns", "state", "backend", "saved_on")
    rows = [
        [*(each.get(name) or "" for name in keys), to_the_minute(each["updated_at"])]
        for each in page["conversations"]
    ]
    console().print(table([*map(str.upper, keys), "UPDATED (UTC)"], rows))
    if page["next"]:
        typer.echo(f"There are more: add --before {page['next']}")


@cli.command()
def show(
    id: Id, client: Client = None, as_json: AsJson = False, url: Url = None, key: Key = None
) -> None:
    """Print one conversation."""
    from app.cli.remote import Remote

    shown = Remote(url, key).request("GET", _path(id), client=client)
    if as_json:
        typer.echo(json.dumps(shown, indent=2))
        return
    typer.echo(
        printable(f"{shown['id']}: {shown['model']}, {shown['turns']} turns, {shown['state']}")
    )
    for message in shown["messages"]:
        extras = "".join(f" [{name}]" for name in ("images", "tool_calls") if message.get(name))
        typer.echo(printable(f"\n{message.get('role')}: {message.get('content', '')}{extras}"))


@cli.command()
def delete(id: Id, client: Client = None, url: Url = None, key: Key = None) -> None:
    """Delete one conversation."""
    from app.cli.remote import Remote

    Remote(url, key).request("DELETE", _path(id), client=client)
    typer.echo("Deleted.")


@cli.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Such as 12h or 7d.")],
    client: Client = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Delete the conversations that have been idle for a time."""
    from app.cli.remote import Remote

    answer = Remote(url, key).request("POST", _path("prune"), older_than=older_than, client=client)
    typer.echo(f"Deleted {answer['deleted']}.")


@cli.command()
def copy(config: Config = None) -> None:
    """Copy the SQLite store at conversations.path into the cluster at cluster.url."""
    from app.protocol.errors import ApiError
    from app.settings import SettingsError, load_settings

    try:
        copied, kept = run_async(_copy(load_settings(config)))
    except (SettingsError, ApiError) as error:
        fail(error)
    typer.echo(f"Copied {copied}. The cluster already had {kept}, and kept its own.")


async def _copy(settings: "Settings") -> tuple[int, int]:
    from app.cluster.conversations import ClusterStore
    from app.features.conversations.archive import copy_all
    from app.features.conversations.sqlite import SqliteStore

    if settings.cluster.url is None:
        fail("set cluster.url, or CORRAL_CLUSTER__URL, to the store to copy into")
    if not (path := settings.conversations.file).exists():
        fail(f"there is no store at {path}; set conversations.path")
    source, target = SqliteStore(path), ClusterStore(settings.cluster.url)
    try:
        return await copy_all(source, target)
    finally:
        await source.close()
        await target.close()


def _path(last: str = "") -> str:
    from app.cli.remote import path_segment

    return "/corral/conversations" + (last and f"/{path_segment(last)}")
