"""May this runner take this call? Queued calls, retries, hedges and pieces all ask here."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from app.scheduling.demand import Constraints
from app.scheduling.state import Backend, Runner

Filter = Callable[[Runner, Constraints, float], bool]


def suits(backend: Backend, wanted: Constraints) -> bool:
    is_named = wanted.backend in (None, backend.name) and backend.name not in wanted.barred
    return is_named and wanted.labels <= backend.settings.labels


def is_available(backend: Backend, wanted: Constraints) -> bool:
    is_withdrawn = backend.is_draining or backend.is_paused
    is_refused = is_withdrawn and wanted.takes_slot and wanted.preempted_on != backend.name
    return backend.health.is_reachable and not (is_refused or backend.is_falling_asleep)


def is_suitable(runner: Runner, wanted: Constraints) -> bool:
    """A call that needs one build is never sent where that is being changed."""
    has_build = wanted.build is None or runner.steady_build == wanted.build != ""
    return (
        has_build
        and (wanted.pin is None or runner.build in wanted.pin)
        and suits(runner.backend, wanted)
    )


class Preference(NamedTuple):
    passes: Filter
    applies: Callable[[Constraints], object] = bool
    """Whether to ask at all. A large fleet has many runners, and most calls want nothing."""


def _has_route(runner: Runner, wanted: Constraints, now: float) -> bool:
    return wanted.route not in runner.backend.missing_routes


def _may_fit(runner: Runner, wanted: Constraints, now: float) -> bool:
    return (runner.context_for(wanted.options, now) or wanted.min_context) >= wanted.min_context


PREFERENCES = (
    Preference(_has_route, attrgetter("route")),
    Preference(lambda runner, wanted, now: not runner.is_stale),
    Preference(_may_fit, attrgetter("min_context")),
    Preference(
        lambda runner, wanted, now: runner.backend.name not in wanted.tried, attrgetter("tried")
    ),
    # For a look-up, since Ollama knows more about a model than other servers do.
    Preference(
        lambda runner, wanted, now: runner.backend.server.is_ollama, lambda e: not e.takes_slot
    ),
    Preference(lambda runner, wanted, now: not runner.is_penalized(wanted.options, now)),
    Preference(
        lambda runner, wanted, now: not runner.backend.is_paused, attrgetter("preempted_on")
    ),
)
"""The weightiest first. One that would leave no runner is passed over."""


def candidates(runners: list[Runner], wanted: Constraints, now: float) -> list[Runner]:
    runners = [each for each in runners if is_available(each.backend, wanted)]
    if wanted.labels or wanted.backend or wanted.barred or wanted.pin or wanted.build is not None:
        runners = [each for each in runners if is_suitable(each, wanted)]
    return preferred(runners, wanted, now) if len(runners) > 1 else runners


def preferred(runners: list[Runner], wanted: Constraints, now: float) -> list[Runner]:
    for passes, applies in PREFERENCES:
        if applies(wanted):
            runners = [each for each in runners if passes(each, wanted, now)] or runners
    return runners
