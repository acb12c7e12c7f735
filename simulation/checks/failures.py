"""Promise 4: a request fails only for a cause that the docs list, and that really held."""

from collections.abc import Callable, Iterator

from simulation.checks import evidence
from simulation.checks.evidence import CORRAL_AWAY, NOTICED_WITHIN
from simulation.checks.findings import Finding
from simulation.checks.prompts import is_refusal
from simulation.history import History, Outcome
from simulation.scenes import MACHINE_FAULTS

_NOT_CONTINUED = {
    "an answer that has a tool call": "a cut stream had delivered a tool call",
    "with tools, this model's template": "a cut stream had tools, and a closed template",
    "with format cannot be continued": "a cut stream had begun JSON",
    "its finish reason already": "a cut stream had delivered its finish reason",
    "kept repeating one token": "a cut stream kept repeating one token",
    "retries.resume": "a stream was cut, with retries.resume off",
    "OpenAI-compatible server's answer": "an OpenAI-compatible server's stream was cut",
    "with `new_field`": "a cut stream had a field that only its server knows",
    "after its thought": "a cut stream's template could not follow its thought",
}


def documented_causes(history: History) -> Iterator[Finding]:
    for outcome in history.outcomes:
        if outcome.error and not cause_of(outcome, history):
            what = "it failed for no documented cause that held"
            if _healthy_work_was_dropped(outcome, history):
                what = "it failed while a healthy backend was answering it"
            yield Finding(4, what, outcome, outcome.error[:200])


def cause_of(outcome: Outcome, history: History) -> str | None:
    return next(filter(None, (cause(outcome, history) for cause in _CAUSES)), None)


def lookups_move(history: History) -> Iterator[Finding]:
    for outcome in (each for each in history.outcomes if each.ask.is_lookup):
        span, model = (outcome.start, outcome.end), outcome.ask.model
        patience = 2 * history.setup.settings["health"]["timeout"] + 1
        if outcome.end - outcome.start < patience or history.during(*span, "hold up Corral"):
            continue
        is_one_fault = len(history.during(*span, *MACHINE_FAULTS)) <= 1
        if is_one_fault and any(evidence.steady_holders(history, outcome, model, *span)):
            yield Finding(4, "a look-up stayed on a backend that did not answer", outcome)


def _its_own_doing(outcome: Outcome, history: History) -> str | None:
    ask, error = outcome.ask, outcome.error or ""
    limits = history.setup.clients.get(ask.client, {})
    if is_refusal(outcome):
        return "its prompt was too long"
    if ask.deadline and "X-Corral-Timeout" in error and outcome.end - outcome.start >= ask.deadline:
        return "its deadline passed"
    is_revoked = history.during(outcome.start, outcome.end, "revoking", subject=ask.client)
    if "API key" in error and limits and (ask.extra == "no key" or is_revoked):
        return "it had no valid key"
    return next((f"its {name}" for name in limits if f"({name})" in error), None)


def _too_much_load(outcome: Outcome, history: History) -> str | None:
    error, limits = outcome.error or "", history.setup.settings["queue"]
    if "queue.max_requests" in error:
        others = evidence.others_in_flight(history, outcome, outcome.start, outcome.end)
        return "the queue was full" if others >= limits["max_requests"] else None
    if "queue.timeout" in error:
        is_busy = evidence.others_in_flight(history, outcome, outcome.start, outcome.end)
        is_disturbed = history.during(outcome.start - NOTICED_WITHIN, outcome.end)
        own_work = (each for each in history.visits if not each.request)
        is_busy = is_busy or any(e.start < outcome.end and e.end > outcome.start for e in own_work)
        return "it waited past queue.timeout" if is_busy or is_disturbed else None
    return None


def _corral_stopped(outcome: Outcome, history: History) -> str | None:
    is_away = history.during(outcome.start, outcome.end, *CORRAL_AWAY)
    return "Corral was stopping" if is_away and "Corral " in (outcome.error or "") else None


def _cannot_be_continued(outcome: Outcome, history: History) -> str | None:
    visits = history.visits_of[outcome.ask.id]
    if not outcome.has_begun or not any(evidence.met_a_fault(history, v) for v in visits):
        return None
    for words, cause in _NOT_CONTINUED.items():
        if words in (outcome.error or ""):
            return cause
    for build in outcome.builds:
        span = (outcome.start, outcome.end)
        if history.during(*span, "change", subject=history.model_of[build]):
            return "a cut stream's model was being changed"
        holders = evidence.steady_holders(history, outcome, history.model_of[build], *span)
        if all(other != build or machine.kind == "openai" for machine, other in holders):
            return "no backend with a cut stream's build stayed up"
    return None


def _no_backend(outcome: Outcome, history: History) -> str | None:
    """That cannot excuse a stream which Corral itself stopped."""
    ask, span = outcome.ask, (outcome.start, outcome.end)
    visits = history.visits_of[ask.id]
    if outcome.answer.text and not any(evidence.met_a_fault(history, each) for each in visits):
        is_fleet_hit = history.during(span[0] - NOTICED_WITHIN, span[1], *MACHINE_FAULTS)
        if not is_fleet_hit:
            return None
    # On a calm fleet, a prompt that is too long is cut or refused.
    needs = 0 if evidence.is_undisturbed(history, outcome) else None
    for models in evidence.needed_models(ask):
        holders = (
            evidence.steady_holders(history, outcome, e, *span, needs=needs, may_wake=True)
            for e in models
        )
        if not any(map(any, holders)):
            return "no backend that could answer stayed up"
    return None


def _out_of_attempts(outcome: Outcome, history: History) -> str | None:
    if _healthy_work_was_dropped(outcome, history):
        return None
    span, visits = (outcome.start, outcome.end), history.visits_of[outcome.ask.id]
    seen = sum(evidence.met_a_fault(history, each) for each in visits)
    # These leave no trace on the machine, and may be met more than once.
    unseen = 2 * len(history.during(*span, "unplugged", "frozen", "hung", "killed", "new context"))
    unseen += len(history.during(span[0] - NOTICED_WITHIN, span[1], "change"))
    if seen + unseen >= history.setup.settings["retries"]["attempts"]:
        return "its attempts ran out"
    if seen >= 2 and history.during(*span, "crash", "end", "garbage"):
        return "it met two crashes"
    if seen + unseen and "too many requests are failing" in (outcome.error or ""):
        return "the budget for retries was spent"
    return None


def _healthy_work_was_dropped(outcome: Outcome, history: History) -> bool:
    return not outcome.ask.is_embedding and any(
        each.was_stopped
        and abs(each.end - outcome.end) < 0.005
        and not evidence.met_a_fault(history, each)
        for each in history.visits_of[outcome.ask.id]
    )


_CAUSES: tuple[Callable[[Outcome, History], str | None], ...] = (
    _its_own_doing,
    _too_much_load,
    _corral_stopped,
    _cannot_be_continued,
    _no_backend,
    _out_of_attempts,
)
