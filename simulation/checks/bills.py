"""Promise 5: usage equals what clients were given, and a refused request costs nothing."""

from collections.abc import Iterator

from simulation import requests
from simulation.checks.evidence import has_some_garbage, met_a_fault
from simulation.checks.findings import Finding
from simulation.history import History, Outcome
from simulator import language

_SAVED_WITHIN = 1.0


def usage_is_what_was_given(history: History) -> Iterator[Finding]:
    for outcome in history.outcomes:
        if not has_a_known_bill(outcome, history) or has_some_garbage(history, outcome):
            continue
        billed, answer = history.bills.get(outcome.ask.id, (0, 0)), outcome.answer
        if outcome.succeeded and outcome.was_told("truncated"):
            continue
        if outcome.succeeded:
            was_cut = any(met_a_fault(history, each) for each in history.visits_of[outcome.ask.id])
            if billed not in (rights := _right_bills(outcome, was_cut)):
                right = f"{billed}, not {rights}"
                yield Finding(5, "the bill is not what the client was given", outcome, right)
        elif not outcome.has_begun:
            was_stopped_by_its_client = outcome.ask.deadline or "Corral stopped" in str(
                answer.error
            )
            if any(billed) and outcome.ask.model != "pipeline" and not was_stopped_by_its_client:
                yield Finding(5, "a request that got nothing was billed", outcome, str(billed))


def has_a_known_bill(outcome: Outcome, history: History) -> bool:
    due = outcome.end + _SAVED_WITHIN
    due += sum(each.end - each.start for each in history.during(outcome.end, due, "hold up Corral"))
    may_be_lost = history.during(outcome.start, due + _SAVED_WITHIN, "kill Corral")
    return bool(history.setup.clients) and outcome.reply.ending == "whole" and not may_be_lost


def _right_bills(outcome: Outcome, was_cut: bool) -> list[tuple[int, int]]:
    ask, answer = outcome.ask, outcome.answer
    if ask.is_lookup:
        return [(0, 0)]
    if ask.is_embedding:
        return [(sum(len(each.split()) for each in requests.texts(ask)), 0)]
    question, thinks = requests.question(ask), ask.model == "think"
    prompt = requests.prompt_tokens(ask, outcome.earlier)
    # A thought that was started again is billed once.
    tokens = len(answer.text.split()) + len(answer.calls) + 3 * thinks
    if ask.model == "pipeline":
        last = language.render([{"role": "user", "content": "w " * ask.words + "in 4 words"}])
        return [(prompt + len(language.tokenize(last)), tokens + ask.words)]
    untemplated = [(len(question.split()), tokens)] if ask.path == "/v1/completions" else []
    # That route hides a thought, so after a cut only the text is counted.
    continued = [(prompt + 1, tokens - 3)] if untemplated and thinks and was_cut else []
    # With no template between them, the prompt's last word and the answer's first are one token.
    joined = [(words - 1, tokens) for words, _ in untemplated if was_cut]
    return [(prompt, tokens), *untemplated, *continued, *joined]
