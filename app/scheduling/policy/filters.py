"""May this runner take this call? Queued calls, retries, hedges and pieces all ask here."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from app.scheduling.demand import Constraints
from app.scheduling.state import Backend, Runner

Filter = Callable[[Runner, Constraints, float], bool]


def suits(backend: Backend, wanted: Constraints) -> bool:
    is_named = wanted.backend in (None, backend.name) and backend.name not in wanted.barred
    is_left = wanted.only is None or backend.name in wanted.only
    return is_named and is_left and wanted.labels <= backend.settings.labels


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


def _may_fit(runner: Runner, wanted: Constraints, now: float) -> bool:
    return (runner.context_for(wanted.options, now) or wanted.min_context) >= wanted.min_context


PREFERENCES = (
    Preference(
        lambda e, wanted, now: wanted.route not in e.backend.missing_routes, attrgetter("route")
    ),
    Preference(lambda e, wanted, now: not e.is_stale),
    Preference(_may_fit, attrgetter("min_context")),
    Preference(lambda e, wanted, now: e.backend.name not in wanted.tried, attrgetter("tried")),
    # For a look-up, since Ollama knows more about a model than other servers do.
    Preference(lambda e, wanted, now: e.backend.server.is_ollama, lambda e: not e.takes_slot),
    Preference(lambda e, wanted, now: not e.is_penalized(wanted.options, now)),
    Preference(lambda e, wanted, now: not e.backend.is_withdrawn, attrgetter("preempted_on")),
    Preference(lambda e, wanted, now: e.backend.name == wanted.moving_to, attrgetter("moving_to")),
)
"""The weightiest first. One that would leave no runner is passed over."""


def candidates(runners: list[Runner], wanted: Constraints, now: float) -> list[Runner]:
    runners = [each for each in runners if is_available(each.backend, wanted)]
    if (
        wanted.labels
        or wanted.backend
        or wanted.barred
        or wanted.only
        or wanted.pin
        or wanted.build is not None
    ):
        runners = [each for each in runners if is_suitable(each, wanted)]
    return preferred(runners, wanted, now) if len(runners) > 1 else runners


def preferred(runners: list[Runner], wanted: Constraints, now: float) -> list[Runner]:
    for passes, applies in PREFERENCES:
        if applies(wanted):
            runners = [each for each in runners if passes(each, wanted, now)] or runners
    return runners
