"""May this runner take this call? Queued calls, retries, hedges and pieces all ask here."""

from collections.abc import Callable

from app.scheduling.demand import Constraints
from app.scheduling.state import Backend, Runner

Filter = Callable[[Runner, Constraints, float], bool]


def suits(backend: Backend, wanted: Constraints) -> bool:
    is_named = wanted.backend in (None, backend.name) and backend.name not in wanted.barred
    return is_named and wanted.labels <= backend.settings.labels


def is_available(backend: Backend, wanted: Constraints) -> bool:
    is_drained = backend.is_draining and wanted.takes_slot and wanted.preempted_on != backend.name
    return backend.health.is_reachable and not is_drained


def is_suitable(runner: Runner, wanted: Constraints) -> bool:
    """A call that needs one build is never sent where that is being changed."""
    has_build = wanted.digest is None or runner.build == wanted.digest != ""
    return has_build and suits(runner.backend, wanted)


def _may_fit(runner: Runner, wanted: Constraints, now: float) -> bool:
    least = wanted.min_context
    return not least or (runner.context_for(wanted.options, now) or least) >= least


PREFERENCES: dict[str, Filter] = {
    "has the route": lambda runner, wanted, now: wanted.route not in runner.backend.missing_routes,
    "is current": lambda runner, wanted, now: not runner.is_stale,
    "fits": lambda runner, wanted, now: _may_fit(runner, wanted, now),
    "is untried": lambda runner, wanted, now: runner.backend.name not in wanted.tried,
    "knows most": lambda runner, wanted, now: wanted.takes_slot or runner.backend.server.is_ollama,
    "is sound": lambda runner, wanted, now: not runner.is_penalized(wanted.options, now),
}
"""The weightiest first. One that would leave no runner is passed over."""


def candidates(runners: list[Runner], wanted: Constraints, now: float) -> list[Runner]:
    runners = [e for e in runners if is_available(e.backend, wanted) and is_suitable(e, wanted)]
    for passes in PREFERENCES.values() if len(runners) > 1 else ():
        runners = [each for each in runners if passes(each, wanted, now)] or runners
    return runners
