"""`corral drain`, `undrain`, `pause`, `resume` and `wake`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from app.cli.common import Key, Url, fail, local_minute, printable, warn

if TYPE_CHECKING:
    from app.cli.remote import Remote

Backend = Annotated[str, typer.Argument(metavar="NAME", help="As `corral status` shows it.")]
_ASK_EVERY = 0.25


def drain(
    name: Backend,
    wait: Annotated[bool, typer.Option("--wait", help="Return once it is idle.")] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Send a backend no new requests."""
    remote, state = _tell(name, "drain", url, key)
    typer.echo(f"{name} is draining, with {state['in_flight']} in flight.")
    while wait and state["in_flight"]:
        if not (state := _next_state(remote, name)):
            fail(f"{name} has left the fleet, and may still be answering")
    if wait:
        typer.echo(f"{name} is idle.")


def undrain(name: Backend, url: Url = None, key: Key = None) -> None:
    """Send a drained backend requests again."""
    state = _next_state(_tell(name, "undrain", url, key)[0], name)
    if state.get("paused"):
        typer.echo(f"{name} is no longer draining, but is paused.")
    elif state.get("state") == "down" and not state.get("asleep"):
        typer.echo(f"{name} is no longer draining, but is down.")
    else:
        typer.echo(f"{name} takes requests again.")


def pause(
    name: Backend,
    length: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 2h.")
    ] = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Give a machine back to its owner: move its answers, and unload its models."""
    until = _tell(name, "pause", url, key, {"for": length})[1]["until"]
    typer.echo(f"{name} is paused until {local_minute(until) if until else 'you resume it'}.")


def resume(name: Backend, url: Url = None, key: Key = None) -> None:
    """End a pause, even outside the backend's hours."""
    until = _tell(name, "resume", url, key)[1]["until"]
    typer.echo(f"{name} is no longer paused{f', until {local_minute(until)}' if until else ''}.")


def wake(name: Backend, url: Url = None, key: Key = None) -> None:
    """Wake a backend, and wait until it is up."""
    remote, state = _tell(name, "wake", url, key)
    if state["state"] == "down":
        warn(f"waking {name}")
    while state.get("state") == "down" and state.get("waking", True):
        state = _next_state(remote, name)
    if state.get("state", "down") == "down":
        problems = remote.request("GET", "/corral/status")["problems"]
        causes = (each["text"] for each in problems if each["backend"] == name)
        fail(printable(next(causes, f"{name} did not wake")))
    typer.echo(f"{name} is up.")


def _tell(
    name: str, action: str, url: str | None, key: str | None, body: object = None
) -> tuple["Remote", dict[str, Any]]:
    from app.cli.remote import Remote, path_segment

    remote = Remote(url, key)
    state = remote.request("POST", f"/corral/backends/{path_segment(name)}/{action}", body)
    if "warning" in state:
        warn(printable(state["warning"]))
    return remote, state


def _next_state(remote: "Remote", name: str) -> dict[str, Any]:
    time.sleep(_ASK_EVERY)
    backends = remote.request("GET", "/corral/status")["backends"]
    return next((each for each in backends if each["name"] == name), {})
