"""Which backends a change to the models applies to."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from app.fleet.progress import Line
from app.fleet.versions import current_copies, disagreement
from app.protocol.changes import Change
from app.protocol.errors import ApiError
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend


class Placement(NamedTuple):
    targets: list[Backend]
    down: list[Backend]
    lacking: list[Backend]
    """They do not have the model to start from, or not its current version."""


def select(backends: Iterable[Backend], labels: frozenset[str], name: str | None) -> list[Backend]:
    chosen = [b for b in backends if labels <= b.settings.labels and name in (None, b.name)]
    if not chosen:
        raise ApiError(400, f"there is no backend{describe_place(name, labels)}")
    return chosen


def place(change: Change, backends: list[Backend]) -> Placement:
    allowed = [backend for backend in backends if backend.may_serve(change.model)]
    if not allowed:
        raise ApiError(400, f"no backend's `models` setting allows '{change.model}'")
    if not (allowed := [backend for backend in allowed if backend.can_change(change.model)]):
        reasons = "; ".join(map(" ".join, why_skipped(backends, change.model).items()))
        raise ApiError(400, f"'{change.model}' cannot be changed on any backend: {reasons}")
    source = change.source
    if source is None:
        return among_reachable(allowed, [])

    # One that has never listed its models may have it, but in a version that nobody has seen.
    holders = [
        each
        for each in allowed
        if (each.installed is None and (change.is_delete or not each.health.is_reachable))
        or (source in (each.installed or ()) and each.can_change(source))
    ]
    if change.path == "/api/create" and all(each.installed is None for each in holders):
        # Ollama will pull it, unless it has yet to delete its own.
        holders = [e for e in allowed if e.may_serve(source) and source not in e.listed]
    if not holders:
        for each in (each for each in backends if source in (each.installed or ())):
            if why := why_skipped([each], source).get(each.name):
                raise ApiError(400, f"'{source}' is on {each.name}, which {why}")
        raise ApiError(404, f"model '{source}' not found")
    if change.is_delete:
        return among_reachable(holders, [])

    copies = [each.runners[source] for each in holders if source in each.runners]
    if problem := disagreement(current_copies(copies)):
        raise ApiError(409, problem)
    stale = [each.backend for each in copies if each.is_stale]
    if not (holders := [each for each in holders if each not in stale]):
        names = ", ".join(each.name for each in stale)
        raise ApiError(503, f"'{source}' is only on {names}, which missed a change to it")
    lacking = stale if source == change.model else [each for each in allowed if each not in holders]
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


def why_skipped(backends: Iterable[Backend], model: str = "") -> dict[str, str]:
    """For each that a change cannot reach, the end of a sentence that begins with its name."""
    reasons = {}
    for backend in (each for each in backends if not model or each.may_serve(model)):
        if not backend.server.is_ollama:
            reasons[backend.name] = "is not an Ollama server"
        elif not backend.can_change(model):
            reasons[backend.name] = "has that name in its `rename`"
        elif not backend.health.is_reachable:
            reasons[backend.name] = "is asleep" if backend.is_asleep else "is down"
    return reasons


def why_out(backend: Backend) -> str:
    """One word, for a backend that takes no work now."""
    if backend.is_paused:
        return "paused"
    if backend.is_draining and backend.is_up_or_asleep:
        return "draining"
    return "asleep" if backend.is_asleep or backend.is_falling_asleep else "down"


def skipping_lines(skipped: Mapping[str, str]) -> list[Line]:
    return [{"status": f"skipping {name}, which {why}"} for name, why in skipped.items()]


def describe_place(backend: str | None, labels: frozenset[str]) -> str:
    """Follows the word "backend" in a message."""
    named = f" named {backend}" if backend else ""
    return named + (f" with the labels {', '.join(sorted(labels))}" if labels else "")


def lacked_by(backend: Backend, pool: BackendPool) -> list[str]:
    """The models that another backend could give it, and that its `models` setting allows."""
    if backend.installed is None:
        return []
    return [
        model
        for model, runners in pool.holders.items()
        if model not in backend.installed
        and backend.may_be_given(model)
        and any(each.backend.can_change(model) for each in runners)
    ]
