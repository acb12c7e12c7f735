"""`corral status`."""

import json
import time
from typing import Annotated

import typer

from app.cli.common import AsJson, Key, Url


def status(
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show a running proxy's backends, models and queue."""
    from rich.console import RenderableType
    from rich.live import Live
    from rich.text import Text

    from app.cli import status_view
    from app.cli.remote import Remote, RemoteError
    from app.cli.status_view import render

    remote, console = Remote(url, key), status_view.console()
    first = remote.request("GET", "/corral/status")
    if not watch:
        console.print(
            Text(json.dumps(first, indent=2)) if as_json else render(first), soft_wrap=as_json
        )
        return

    def view() -> RenderableType:
        try:
            latest = remote.try_request("GET", "/corral/status")
        except RemoteError as error:
            latest = {"error": str(error)}
        if as_json:
            return Text(json.dumps(latest))
        return Text(latest["error"], "red") if "error" in latest else render(latest, recent=8)

    try:
        while as_json or not console.is_terminal:
            console.print(view(), soft_wrap=as_json)
            time.sleep(1)
        with Live(view(), console=console, auto_refresh=False) as live:
            while True:
                time.sleep(1)
                live.update(view(), refresh=True)
    except KeyboardInterrupt:
        pass
