"""What several commands share."""

from collections.abc import Coroutine
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, NoReturn, TypeVar
from unicodedata import category

import typer

T = TypeVar("T")

Url = Annotated[
    str | None,
    typer.Option("--url", help="The running Corral. [env: CORRAL_URL; default: 127.0.0.1:11435]"),
]
Key = Annotated[str | None, typer.Option("--key", help="Its API key. [env: CORRAL_KEY]")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A YAML settings file. [env: CORRAL_CONFIG]")
]


def warn(message: object) -> None:
    typer.echo(f"corral: {message}", err=True)


def fail(message: object, status: int = 1) -> NoReturn:
    warn(message)
    raise typer.Exit(status)


def printable(text: object) -> str:
    """Text from elsewhere must not be able to drive the terminal."""
    return "".join(c if _is_harmless(c) else "\N{REPLACEMENT CHARACTER}" for c in str(text))


def _is_harmless(character: str) -> bool:
    """Python counts wide spaces and joiners as unprintable, but people's names have them."""
    return character.isprintable() or character in "\n\u200c\u200d" or category(character) == "Zs"


def to_the_minute(date: str) -> str:
    """Of an ISO date and time."""
    return date[:16].replace("T", " ")


def local_minute(date: str) -> str:
    """By this machine's clock, since Corral's may be in another time zone."""
    return to_the_minute(datetime.fromisoformat(date).astimezone().isoformat())


def run_async(main: Coroutine[None, None, T]) -> T:
    import asyncio

    _allow_many_connections()
    try:
        import uvloop
    except ImportError:  # on Windows
        return asyncio.run(main)
    return uvloop.run(main)


def _allow_many_connections() -> None:
    """Each queued call holds a socket, and the usual limit of 1,024 is far below the queue's."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
