"""The status document, laid out for a terminal."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from app.cli.common import local_minute, printable

_COLOURS = {"up": "green", "down": "red", "ejected": "yellow"}
_NAMED = 5
_SLOT_NOTES = {"learning": "+", "unknown": "?"}


def render(status: dict[str, Any], recent: int = 0) -> RenderableType:
    queue = f"{status['queued']} queued"
    if status["queued"]:
        queue += f", the oldest for {status['longest_wait_seconds']:.1f}s"
    parts: list[RenderableType] = [
        Text(f"Corral {status['version']}, {status['strategy']}: {queue}\n", "bold"),
        _backends(status["backends"]),
    ]
    if any(backend["models"] for backend in status["backends"]):
        parts += ["", _models(status["backends"])]
    if recent and status["recent"]:
        parts += ["", _requests(status["recent"][:recent])]
    parts += [
        Text(printable(line)) for backend in status["backends"] for line in sync_advice(backend)
    ]
    for model, why in status.get("unavailable_models", {}).items():
        parts.append(Text(printable(f"{model} is unavailable: {why}")))
    parts += [Text(printable(f"Warning: {warning}"), "yellow") for warning in status["warnings"]]
    return Group(*parts)


def sync_advice(backend: dict[str, Any]) -> Iterator[str]:
    name, lacks = backend["name"], backend.get("lacks", [])
    if copy := backend.get("receiving"):
        done = copy["completed"] / copy["total"]
        yield f"{name} is receiving {copy['model']} from {copy['from']}: {done:.0%}"
    elif lacks:
        more = f" and {len(lacks) - _NAMED} more" if len(lacks) > _NAMED else ""
        some = ", ".join(lacks[:_NAMED]) + more
        yield f"{name} lacks {some}. To copy: corral sync --to {shlex.quote(name)}"


def console() -> Console:
    """Output that goes to a program is not wrapped."""
    return Console(width=None if Console().is_terminal else 200)


def table(columns: list[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(box=None, pad_edge=False)
    for column in columns:
        result.add_column(column, overflow="fold")
    for row in rows:
        # As Text, so that Rich reads no markup in it.
        result.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    return result


def _backends(backends: list[dict[str, Any]]) -> Table:
    rows = [
        [
            backend["name"],
            _state(backend),
            backend["in_flight"],
            backend["version"] if backend.get("kind", "ollama") == "ollama" else backend["server"],
            "" if backend.get("asleep") else backend["reason"],
        ]
        for backend in backends
    ]
    return table(["BACKEND", "STATE", "IN FLIGHT", "VERSION", ""], rows)


def _state(backend: dict[str, Any]) -> Text:
    words = [backend["state"], *(each for each in ("draining", "paused") if backend.get(each))]
    if backend.get("asleep"):
        words[0] = "waking" if backend.get("waking") else "asleep"
    if until := backend.get("paused_until"):
        words[-1] += f" until {local_minute(until)}"
    return Text(", ".join(words), _COLOURS.get(words[0], ""))


def _models(backends: list[dict[str, Any]]) -> Table:
    rows = [
        [
            model["name"],
            backend["name"],
            "avoided" if model["avoided"] else "yes" if model["loaded"] else "",
            f"{model['in_flight']}/{model['slots']}{_SLOT_NOTES.get(model['slots_source'], '')}",
            model["tokens_per_second"] or "",
            model["loads"],
            model["affinity_hits"],
        ]
        for backend in backends
        for model in backend["models"]
    ]
    rows.sort(key=lambda row: row[0])
    return table(["MODEL", "BACKEND", "LOADED", "SLOTS", "TOKENS/S", "LOADS", "CACHE HITS"], rows)


def _requests(requests: list[dict[str, Any]]) -> Table:
    keys = ("seconds_ago", "client", "model", "backend", "why", "seconds", "outcome")
    rows = [[request[key] for key in keys] for request in requests]
    return table(["AGO", "CLIENT", "MODEL", "BACKEND", "WHY", "SECONDS", "OUTCOME"], rows)
