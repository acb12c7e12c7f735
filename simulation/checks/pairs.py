"""Promise 3: turning on an optimisation changes no outcome, text or bill."""

from collections.abc import Iterator

from simulation.checks.bills import has_a_known_bill
from simulation.checks.evidence import is_undisturbed, others_in_flight
from simulation.checks.failures import cause_of
from simulation.checks.findings import Finding
from simulation.checks.prompts import is_refusal
from simulation.history import History, Outcome
from simulator import language

_DO_NOT_DEPEND_ON_TIMING = (None, "its prompt was too long", "it had no valid key")


def same_either_way(with_it: History, without: History, name: str) -> Iterator[Finding]:
    """Compares the requests that no fault, and no crowd, could have ended differently."""
    others = {each.ask.id: each for each in without.outcomes}
    for outcome in with_it.outcomes:
        other = others.get(outcome.ask.id)
        if (
            other is None
            or not _is_comparable(outcome, with_it)
            or not _is_comparable(other, without)
        ):
            continue
        on, off = _seen(outcome, with_it), _seen(other, without)
        for aspect in (each for each in on if each in off and on[each] != off[each]):
            detail = f"{on[aspect]!r} with it, {off[aspect]!r} without"
            yield Finding(3, f"{name} changes the {aspect}", outcome, detail)


def _is_comparable(outcome: Outcome, history: History) -> bool:
    if outcome.reply.ending != "whole" or not is_undisturbed(history, outcome):
        return False
    if outcome.error and cause_of(outcome, history) not in _DO_NOT_DEPEND_ON_TIMING:
        is_alone = not others_in_flight(history, outcome, outcome.start, outcome.end)
        return is_alone and "queue.max_requests" in outcome.error
    return True


def _seen(outcome: Outcome, history: History) -> dict[str, object]:
    answer, visits = outcome.answer, history.visits_of[outcome.ask.id]
    # Which server answers may differ, and they differ in what they refuse and in what they add.
    if any(history.machines[each.machine].kind != "ollama" for each in visits):
        return {}
    seen: dict[str, object] = {"outcome": outcome.succeeded, "text": language.unsigned(answer.text)}
    seen["warning"] = outcome.was_told("truncated")
    if seen["warning"]:
        return {"warning": True}
    if has_a_known_bill(outcome, history):
        seen["bill"] = history.bills.get(outcome.ask.id, (0, 0))
    if answer.error:
        error = answer.frames[-1]["error"]
        seen["error"] = error if isinstance(error, str) else (error["type"], error.get("code"))
        if is_refusal(outcome):  # whose words and counts depend on the generation that was asked
            seen["error"] = isinstance(error, str) or seen["error"]
        elif isinstance(error, dict):
            seen["message"] = error["message"]
    elif answer.frames:
        seen["context"] = "context" in answer.frames[-1]
    return seen
