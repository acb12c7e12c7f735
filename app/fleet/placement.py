"""Which backends a change to the models applies to."""

from collections.abc import Iterable
from typing import NamedTuple

from app.errors import ApiError
from app.ollama.changes import Change
from app.scheduling.demand import describe_place
from app.scheduling.state import Backend


class Placement(NamedTuple):
    targets: list[Backend]
    down: list[Backend]
    lacking: list[Backend]
    """They do not have the model to start from."""


def select(backends: Iterable[Backend], labels: frozenset[str], name: str | None) -> list[Backend]:
    chosen = [b for b in backends if labels <= b.settings.labels and name in (None, b.name)]
    if not chosen:
        raise ApiError(400, f"there is no backend{describe_place(name, labels)}")
    return chosen


def place(change: Change, backends: list[Backend]) -> Placement:
    allowed = [backend for backend in backends if backend.may_serve(change.model)]
    if not allowed:
        raise ApiError(400, f"no backend's `models` setting allows '{change.model}'")
    source = change.source
    if source is None:
        return among_reachable(allowed, [])

    # One that has never answered may have it.
    holders = [each for each in allowed if each.installed is None or source in each.installed]
    if change.path == "/api/create" and all(each.installed is None for each in holders):
        holders = [each for each in allowed if each.may_serve(source)]  # Ollama will pull it
    if not holders:
        raise ApiError(404, f"model '{source}' not found")
    lacking = [] if source == change.model else [each for each in allowed if each not in holders]
    return among_reachable(holders, lacking)


def among_reachable(backends: list[Backend], lacking: list[Backend]) -> Placement:
    if not any(each.health.is_reachable for each in backends):
        names = ", ".join(each.name for each in backends)
        raise ApiError(503, f"every backend that this applies to is down: {names}")
    down = [each for each in (*backends, *lacking) if not each.health.is_reachable]
    return Placement(
        [each for each in backends if each not in down],
        down,
        [each for each in lacking if each not in down],
    )
