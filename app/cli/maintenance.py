"""`corral drain`, `undrain`, `pin`, `reload` and `key`."""

import json
import time
from typing import Annotated

import typer

from app.cli.common import Key, Url

Backend = Annotated[str, typer.Argument(metavar="NAME", help="As `corral status` shows it.")]


def drain(
    name: Backend,
    wait: Annotated[bool, typer.Option("--wait", help="Return once it is idle.")] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Send a backend no new requests."""
    from app.cli.remote import Remote, path_segment

    remote = Remote(url, key)
    drained = remote.request("POST", f"/corral/backends/{path_segment(name)}/drain")
    in_flight = drained["in_flight"]
    typer.echo(f"{name} is draining, with {in_flight} in flight.")
    while wait and in_flight:
        time.sleep(0.25)
        backends = remote.request("GET", "/corral/status")["backends"]
        in_flight = sum(each["in_flight"] for each in backends if each["name"] == name)
    if wait:
        typer.echo(f"{name} is idle.")


def undrain(name: Backend, url: Url = None, key: Key = None) -> None:
    """Send a drained backend requests again."""
    from app.cli.remote import Remote, path_segment

    Remote(url, key).request("POST", f"/corral/backends/{path_segment(name)}/undrain")
    typer.echo(f"{name} takes requests again.")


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


def key(name: Annotated[str, typer.Argument(help="The client's name.")]) -> None:
    """Make an API key and its settings entry."""
    from app.access.keys import new_key
    from app.cli.common import fail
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
