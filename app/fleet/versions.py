"""Which of the copies of a model are the version that the operator wants."""

from collections.abc import Iterable

from app.scheduling.state import Runner


def current_copies(runners: Iterable[Runner]) -> list[Runner]:
    """Those that may be a source. One that missed a change never is."""
    return [each for each in runners if each.backend.can_change(each.model) and not each.is_stale]


def disagreement(copies: list[Runner]) -> str:
    """Empty if they are one version. Builds of it for different engines have different digests."""
    builds = {(each.info.engine, each.info.digest) for each in copies}
    if len(builds) == len(dict(builds)):
        return ""
    model, versions = copies[0].model, ", ".join(map(_describe, copies))
    advice = f"Choose with `corral sync {model} --from NAME`"
    return f"{model} has different digests: {versions}. {advice}"


def _describe(runner: Runner) -> str:
    date = str(runner.info.entry.get("modified_at", ""))[:10]
    return f"{runner.backend.name} has {runner.info.digest[:12]} of {date}"
