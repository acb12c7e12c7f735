"""Works out which models each backend should be given, and from where."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from app.fleet.versions import current_copies, disagreement
from app.protocol.changes import Change, own_change, read_change
from app.protocol.inventory import ModelInfo
from app.protocol.missed import Missed
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend, Runner


class Seen(NamedTuple):
    """What a plan takes one backend to have of one model, and to be waiting for."""

    backend: Backend
    digest: str | None
    missed: Missed | None


class Copy(NamedTuple):
    model: str
    info: ModelInfo
    source: Backend
    targets: list[Backend]
    seen: dict[Backend, Seen]


class Chore(NamedTuple):
    """What one backend needs for one model. With no action, its missed change is settled."""

    model: str
    seen: Seen
    action: Copy | Change | None


class SyncPlan(NamedTuple):
    copies: list[Copy]
    obstacles: list[str]
    """For each model that cannot be brought in step, why, and what to do."""


def seen_on(backend: Backend, model: str, pool: BackendPool) -> Seen:
    info = backend.listed.get(model)
    return Seen(backend, info.digest if info else None, pool.missed_by(backend).get(model))


def copy_from(source: Runner, targets: Iterable[Backend], pool: BackendPool) -> Copy:
    backends = [source.backend, *targets]
    seen = {each: seen_on(each, source.model, pool) for each in backends}
    return Copy(source.model, source.info, source.backend, backends[1:], seen)


def plan(
    pool: BackendPool,
    models: Collection[str],
    targets: Collection[Backend],
    source: Backend | None = None,
) -> SyncPlan:
    """`source` settles which version is meant."""
    result = SyncPlan([], [])
    for model in models:
        try:
            if copy := _plan_one(model, pool, targets, source):
                result.copies.append(copy)
        except _Obstacle as obstacle:
            result.obstacles.append(str(obstacle))
    return result


def why_not_copyable(model: str, info: ModelInfo) -> str:
    if info.is_remote or info.engine == "mlx":
        kind = "a link to a remote model" if info.is_remote else "in MLX's format"
        advice = "run `ollama pull` or `ollama create` through Corral"
        return f"{model} is {kind}, which cannot be copied; {advice}"
    return ""


class _Obstacle(Exception):
    pass


def _plan_one(
    model: str, pool: BackendPool, backends: Collection[Backend], source: Backend | None
) -> Copy | None:
    holders = [each for each in pool.holders.get(model, ()) if each.backend.can_change(model)]
    if not holders and model in pool.holders:
        raise _Obstacle(f"{model} can be copied only from an Ollama that has it under that name")
    current = [e for e in holders if e.backend is source] if source else current_copies(holders)
    if not current:
        which = f"the current version of {model}" if holders else model
        raise _Obstacle(f"{source.name} lacks {model}" if source else f"no backend has {which}")
    if problem := disagreement(current):
        raise _Obstacle(problem)
    # Builds for different engines are one version, and each stays where it is.
    best = min(
        current,
        key=lambda each: (
            each.info.engine == "mlx",
            not each.backend.health.is_reachable,
            each.backend.is_paused,
            each.backend.in_flight,
        ),
    )
    targets = [each for each in backends if _needs(each, model, best.info)]
    if not source:  # one that is waiting for another version goes on waiting
        targets = [
            each for each in targets if _awaited(each, model, pool) in (None, best.info.digest)
        ]
    if not targets:
        return None
    if reason := why_not_copyable(model, best.info):
        raise _Obstacle(reason)
    if not best.backend.health.is_reachable:
        raise _Obstacle(f"{model} is only on {best.backend.name}, which is down")
    return copy_from(best, targets, pool)


def _needs(backend: Backend, model: str, wanted: ModelInfo) -> bool:
    if not backend.health.is_reachable or backend.installed is None:
        return False
    has = backend.installed.get(model)
    is_current = has is not None and (has.digest == wanted.digest or has.engine != wanted.engine)
    return backend.may_be_given(model) and not is_current


def _awaited(backend: Backend, model: str, pool: BackendPool) -> str | None:
    return pool.missed_by(backend).get(model, Missed()).digest


def catching_up(pool: BackendPool) -> Iterator[Chore]:
    for backend in pool.backends.values() if pool.missed else ():
        if backend.health.is_reachable and backend.installed is not None:
            for model, missed in pool.missed_by(backend).items():
                yield from _catch_up(seen_on(backend, model, pool), model, missed, pool)


def _catch_up(seen: Seen, model: str, missed: Missed, pool: BackendPool) -> Iterator[Chore]:
    """Nothing, if it has to wait for a backend that has the version."""
    backend = seen.backend
    has = backend.listed.get(model)
    if has and missed.deletes(has.digest):
        yield Chore(model, seen, own_change("/api/delete", model=has.name))
        return
    is_due = missed.replaces(has.digest) if has else missed.digest is not None
    holders = [each for each in pool.holders.get(model, ()) if each.info.digest == missed.digest]
    has_gone = not holders and all(map(_is_known, pool.backends.values()))
    if not is_due or has_gone or not backend.may_be_given(model):
        yield Chore(model, seen, None)
        return
    sources = [
        each
        for each in holders
        if each.backend.health.is_reachable
        and each.backend.can_change(model)
        and not why_not_copyable(model, each.info)
        and not (missed.pull and has and has.engine != each.info.engine)
    ]
    if sources:
        source = min(sources, key=lambda each: each.backend.is_paused)
        yield Chore(model, seen, copy_from(source, [backend], pool))
    elif missed.pull:
        yield Chore(model, seen, read_change("/api/pull", missed.pull.encode()))


def _is_known(backend: Backend) -> bool:
    return backend.health.is_reachable and backend.installed is not None
