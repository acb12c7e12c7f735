"""Which backends a change to the models applies to."""

from collections.abc import Iterable
from typing import NamedTuple

from app.errors import ApiError
from app.ollama.changes import Change
from app.scheduling.demand import describe_place
from app.scheduling.state import Backend


class Placement(NamedTuple):
    targets: list[Backend]
    skipped: dict[str, str]
    """Why, by name, for those that it should have applied to."""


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
        return among_reachable(allowed, {})

    # One that has never answered may have it.
    holders = [each for each in allowed if each.installed is None or source in each.installed]
    if change.path == "/api/create" and all(each.installed is None for each in holders):
        holders = [each for each in allowed if each.may_serve(source)]  # Ollama will pull it
    if not holders:
        raise ApiError(404, f"model '{source}' not found")
    lacking = [] if source == change.model else [each for each in allowed if each not in holders]
    return among_reachable(holders, {each.name: f"lacks {source}" for each in lacking})


def among_reachable(backends: list[Backend], skipped: dict[str, str]) -> Placement:
    down = {each.name: "is down" for each in backends if not each.health.is_reachable}
    if len(down) == len(backends):
        raise ApiError(503, f"every backend that this applies to is down: {', '.join(down)}")
    return Placement([each for each in backends if each.name not in down], skipped | down)
