"""`corral pin`, `reload`, `restart` and `key`."""

import json
from typing import Annotated

import typer

from app.cli.common import Key, Url, fail


def pin(
    model: Annotated[str, typer.Argument(help="An embedding model.")],
    backends: Annotated[list[str], typer.Argument(help="Several, if their vectors agree.")],
    url: Url = None,
    key: Key = None,
) -> None:
    """Choose whose build of a model gives its vectors."""
    from app.cli.remote import Remote

    body = {"model": model, "backends": backends}
    pinned = Remote(url, key).request("POST", "/corral/pin", body)
    typer.echo(f"The vectors of {pinned['model']} now come from {', '.join(pinned['backends'])}.")


def reload(url: Url = None, key: Key = None) -> None:
    """Make a running proxy read its settings again."""
    from app.cli.remote import Remote

    answer = Remote(url, key).request("POST", "/corral/reload")
    typer.echo("Reloaded.")
    for name in answer["needs_restart"]:
        typer.echo(f"The change to {name} needs a restart.")
    for warning in answer["warnings"]:
        typer.echo(f"Warning: {warning}")


def restart(url: Url = None, key: Key = None) -> None:
    """Start the installed version on the same socket, and refuse nobody."""
    from app.cli.remote import Remote

    successor = Remote(url, key).request("POST", "/corral/restart")["pid"]
    typer.echo(f"Process {successor} has taken over. The old one exits when its answers are done.")


def key(name: Annotated[str, typer.Argument(help="The client's name.")]) -> None:
    """Make an API key and its settings entry."""
    from app.access.keys import new_key
    from app.settings.fields import check_name, hash_key

    try:
        check_name(name)
    except ValueError as error:
        fail(error, 2)
    secret = new_key()
    typer.echo(f"The key, which is shown only this once:\n\n    {secret}\n")
    typer.echo("Add this to the settings file, then run `corral reload`:\n")
    typer.echo(f'clients:\n  - name: {json.dumps(name)}\n    key_sha256: "{hash_key(secret)}"')
    typer.echo(
        "  # Once there are clients, every caller must be one. To keep this machine as admin:\n"
        "  # - {name: local, networks: [127.0.0.1, '::1'], admin: true}"
    )
