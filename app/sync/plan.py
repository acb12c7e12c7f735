"""Works out which models each backend should be given, and from where."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from app.ollama.changes import Change, own_change, read_change
from app.ollama.inventory import ModelInfo
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend, Runner


class Copy(NamedTuple):
    model: str
    info: ModelInfo
    source: Backend
    targets: list[Backend]


class Chore(NamedTuple):
    """What one backend needs for one model. With no action, its missed change is settled."""

    backend: Backend
    model: str
    action: Copy | Change | None


class Plan(NamedTuple):
    copies: list[Copy]
    obstacles: list[str]
    """For each model that cannot be brought in step, why, and what to do."""


def plan(
    pool: BackendPool,
    models: Collection[str],
    targets: Collection[Backend],
    source: Backend | None = None,
) -> Plan:
    """`source` settles which version is meant."""
    result = Plan([], [])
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
    holders = [*_holders(model, pool)]
    if not holders and model in pool.holders:
        raise _Obstacle(f"{model} can be copied only from an Ollama that has it under that name")
    current = [
        each for each in holders if (each.backend is source if source else not each.is_stale)
    ]
    if not current:
        raise _Obstacle(f"{source.name} lacks {model}" if source else f"no backend has {model}")
    # Builds for different engines are one version, and each stays where it is.
    best = min(
        current,
        key=lambda each: (
            each.info.engine == "mlx",
            not each.backend.health.is_reachable,
            each.backend.in_flight,
        ),
    )
    rivals = [each for each in current if each.info.engine == best.info.engine]
    if len({each.info.digest for each in rivals}) > 1:
        versions = ", ".join(map(_describe, rivals))
        advice = f"Choose with `corral sync {model} --from NAME`"
        raise _Obstacle(f"{model} has several versions: {versions}. {advice}")
    targets = [each for each in backends if _needs(each, model, best.info)]
    if not targets:
        return None
    if reason := why_not_copyable(model, best.info):
        raise _Obstacle(reason)
    if not best.backend.health.is_reachable:
        raise _Obstacle(f"{model} is only on {best.backend.name}, which is down")
    return Copy(model, best.info, best.backend, targets)


def _describe(runner: Runner) -> str:
    date = str(runner.info.entry.get("modified_at", ""))[:10]
    return f"{runner.backend.name} has {runner.info.digest[:12]} of {date}"


def _needs(backend: Backend, model: str, wanted: ModelInfo) -> bool:
    if not backend.health.is_reachable or backend.installed is None:
        return False
    has = backend.installed.get(model)
    is_current = has is not None and (has.digest == wanted.digest or has.engine != wanted.engine)
    return backend.may_serve(model) and backend.can_change(model) and not is_current


def _holders(model: str, pool: BackendPool) -> Iterator[Runner]:
    return (each for each in pool.holders.get(model, ()) if each.backend.can_change(model))


def catching_up(pool: BackendPool) -> Iterator[Chore]:
    for (name, model), missed in [*pool.missed.items()]:
        backend = pool.backends.get(name)
        if not backend or not backend.health.is_reachable or backend.installed is None:
            continue
        has = backend.listed.get(model)
        is_wanted = backend.may_serve(model) and backend.can_change(model)
        holders = [
            each for each in pool.holders.get(model, ()) if each.info.digest == missed.digest
        ]
        sources = [
            each
            for each in holders
            if each.backend.health.is_reachable and not why_not_copyable(model, each.info)
        ]
        if missed.digest is None:
            deletion = None
            if has and missed.deletes(has.digest):
                deletion = own_change("/api/delete", model=has.name)
            yield Chore(backend, model, deletion)
        elif (has and has.digest == missed.digest) or not is_wanted:
            yield Chore(backend, model, None)
        elif sources:
            yield Chore(backend, model, Copy(model, sources[0].info, sources[0].backend, [backend]))
        elif missed.pull and holders:
            yield Chore(backend, model, read_change("/api/pull", missed.pull.encode()))
        elif not holders and all(each.installed is not None for each in pool.backends.values()):
            yield Chore(backend, model, None)  # that version has since gone from the fleet
