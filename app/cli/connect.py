"""`corral connect`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.common import Key, Url, fail, printable, warn
from app.features.setups import SET_UPS, Target

if TYPE_CHECKING:
    from app.cli.remote import Remote

_AGENTS_NEED = 32_768
_LISTED_WITHIN = 15


def connect(
    client: Annotated[str, typer.Argument(metavar="CLIENT", help=", ".join(SET_UPS))],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the one with most context.")
    ] = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Print a client's set-up, with this Corral's address and the model's real context."""
    from app.cli.remote import Remote

    if (set_up := SET_UPS.get(client.lower())) is None:
        fail(f"there is no set-up for {client!r}; choose from {', '.join(SET_UPS)}", 2)
    remote = Remote(url, key)
    model = model or _roomiest(remote)
    window = _window(remote, model)
    typer.echo(set_up.text(Target(remote.address.url, printable(model), window, remote.key)))
    warn(set_up.usage)
    if set_up.is_agent and window < _AGENTS_NEED:
        advice = "Use an alias that has `options: {num_ctx: 65536}`; see docs/clients.md"
        warn(f"{window:,} tokens is too few for an agent. {advice}")


def _roomiest(remote: "Remote") -> str:
    listed = remote.request("GET", "/v1/models")["data"]
    for each in sorted(listed, key=lambda each: -each.get("context_length", 0)):
        shown = remote.request("POST", "/api/show", {"model": each["id"]})
        if "completion" in shown.get("capabilities", ["completion"]):
            return str(each["id"])
    return fail("this Corral has no model that chats; pull one first")


def _window(remote: "Remote", model: str) -> int:
    """A server shows its default context only once it has run the model."""
    if window := _shown(remote, model):
        return window
    warn(f"loading {printable(model)}, to learn its context")
    remote.request("POST", "/api/generate", {"model": model, "stream": False})
    for _ in range(_LISTED_WITHIN * 4):
        if window := _shown(remote, model):
            return window
        time.sleep(0.25)
    return fail(
        f"no backend tells the context of {printable(model)}; give it an alias with `num_ctx`"
    )


def _shown(remote: "Remote", model: str) -> int:
    parameters = remote.request("POST", "/api/show", {"model": model}).get("parameters") or ""
    pairs = (line.split() for line in parameters.splitlines())
    return next((int(pair[1]) for pair in pairs if pair[:1] == ["num_ctx"]), 0)
