"""What the history shows of the state of the fleet, at the time of a request."""

from collections.abc import Iterator

from simulation import requests
from simulation.history import History, Outcome, Period, Visit, version
from simulation.scenes import MACHINE_FAULTS, Ask
from simulation.setup import WAKES_WITHIN, MachinePlan

NOTICED_WITHIN = 9.0
"""Corral learns that a machine is back, or has another model, from its probes."""
CORRAL_AWAY = ("restart", "kill Corral")
_LEAST_GARBAGE = 31
_WAKE_TRIED_AGAIN_AFTER = 61.0


def faults(history: History, machine: str, start: float, end: float) -> list[Period]:
    return history.during(start, end, *MACHINE_FAULTS, subject=machine)


def met_a_fault(history: History, visit: Visit) -> bool:
    return bool(faults(history, visit.machine, visit.start, visit.end))


def has_some_garbage(history: History, outcome: Outcome) -> bool:
    """Its machine died after a few such tokens, too few to tell them from an answer."""
    visits = history.visits_of[outcome.ask.id]
    met = any(history.during(v.start, v.end, "garbage", subject=v.machine) for v in visits)
    return met and 0 < outcome.answer.text.count("G") < _LEAST_GARBAGE


def steady_holders(
    history: History,
    outcome: Outcome,
    model: str,
    start: float,
    end: float,
    memory: float = NOTICED_WITHIN,
    needs: int | None = None,
    may_wake: bool = False,
) -> Iterator[tuple[MachinePlan, str]]:
    """The machines that could take the request all that time, each with its build of the model.

    It `needs` a context of so many tokens: by default, those of its prompt and its answer.
    With `may_wake`, one that was asleep counts.
    """
    ask = outcome.ask
    needs = outcome.prompt_tokens + ask.words + 3 if needs is None else needs
    if history.during(start, end, "delete", subject=model):
        return
    for name, machine in history.machines.items():
        build = history.build_on(name, model, start - NOTICED_WITHIN, end)
        is_out = faults(history, name, start - memory, end) or (
            history.during(start, end, "drain", "pause", subject=name)
            or (
                history.during(start - NOTICED_WITHIN, end, "asleep", subject=name)
                and (not may_wake or _failed_to_wake(history, name, start))
            )
        )
        is_current = build and history.outdated.get(version(build), end + 1) > end
        if ask.model == "embed" and not history.gives_vectors(build or "", start, end):
            continue
        fits = ask.is_lookup or history.context_for(outcome, name) >= needs
        if build and is_current and fits and not is_out and ask.backend in (None, name):
            yield from [(machine, build)] * _understands(machine, ask)


def is_undisturbed(history: History, outcome: Outcome) -> bool:
    return not history.during(outcome.start - NOTICED_WITHIN, outcome.end)


def others_in_flight(history: History, outcome: Outcome, start: float, end: float) -> int:
    others = (each for each in history.outcomes if each is not outcome)
    return sum(each.start <= end and start <= each.end + 0.01 for each in others)


def needed_models(ask: Ask) -> list[list[str]]:
    """For each call that it takes, the models that may answer."""
    return [["open"], ["m"]] if ask.model == "pipeline" else [requests.models(ask)]


def _failed_to_wake(history: History, machine: str, now: float) -> bool:
    """It went away again before a probe could find it, and is not yet due for another try."""
    since = now - WAKES_WITHIN - _WAKE_TRIED_AGAIN_AFTER
    wakes = (when for when, *hook in history.hooks if hook == [machine, "wake"])
    return any(
        when < each.start
        for when in wakes
        if since < when < now
        for each in faults(history, machine, when, when + NOTICED_WITHIN)
    )


def _understands(machine: MachinePlan, ask: Ask) -> bool:
    return machine.kind != "openai" or ask.path not in ("/v1/messages", "/v1/responses")
