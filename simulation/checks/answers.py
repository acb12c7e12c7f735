"""Promises 1 and 2: a whole, correct answer from one current build, or an error in its dialect."""

from collections.abc import Iterator

from simulation import requests
from simulation.checks.evidence import CORRAL_AWAY, has_some_garbage, steady_holders
from simulation.checks.findings import Finding
from simulation.history import MALFORMED, History, Outcome, version
from simulator import language


def whole_and_correct(history: History) -> Iterator[Finding]:
    for outcome in history.outcomes:
        if outcome.reply.ending == "whole":
            if what := _flaw(outcome, history):
                yield Finding(1, what, outcome)
        elif outcome.reply.ending != "hung up":
            was_killed = history.during(outcome.start, outcome.end, "kill Corral")
            was_away = history.during(outcome.start, outcome.end, *CORRAL_AWAY)
            if not (was_killed or (was_away and not outcome.reply.status)):
                yield Finding(1, "the connection was cut", outcome)


def _flaw(outcome: Outcome, history: History) -> str:
    ask, answer = outcome.ask, outcome.answer
    if answer.error == MALFORMED:
        return MALFORMED
    if outcome.reply.status != 200 and not answer.error:
        return "an error has no message"
    if answer.error and isinstance(answer.frames[-1]["error"], str) != ask.path.startswith("/api/"):
        return "an error is in another dialect"
    if outcome.was_told("truncated"):
        is_cut_short = not (answer.error or ask.is_embedding or answer.is_complete)
        return "the answer is silently cut" if is_cut_short else ""
    if ask.is_embedding and outcome.succeeded:
        right = [language.embed(e)[: 1 if ask.reranks else None] for e in requests.texts(ask)]
        return "" if [each[:-1] for each in outcome.vectors] == right else "the vectors are wrong"
    if ask.is_embedding or ask.is_lookup or has_some_garbage(history, outcome):
        return ""

    text = language.unsigned(answer.text)
    rights = [requests.right_text(ask, outcome.earlier)]
    if ask.path == "/v1/completions" and any(m.kind != "ollama" for m in history.setup.machines):
        rights.append(requests.right_text(ask, [], is_templated=False))
    if answer.error:
        is_sound = any(each.startswith(text.rstrip("G")) for each in rights)
        return "" if is_sound else "the text before the error is wrong"
    if not answer.is_complete:
        return "the answer is silently cut"
    if text not in rights or answer.calls != ["f"] * (ask.extra == "tools"):
        return "the answer is wrong"
    is_fallback = {history.model_of[each] for each in outcome.builds} != {requests.models(ask)[0]}
    if is_fallback and not outcome.was_told("fallback="):
        return "another model answered, and nothing says so"
    return ""


def one_current_build(history: History) -> Iterator[Finding]:
    for since, builds in history.vector_builds:
        if len(builds) > 1:
            yield Finding(2, "a model's vectors came from several builds", None, f"From {since}")
    for outcome in history.outcomes:
        if len(outcome.builds) > 1:
            yield Finding(2, "one answer has several builds", outcome, str(outcome.builds))
        for build in outcome.builds:
            if history.outdated.get(version(build), outcome.end) < outcome.start:
                span = (outcome.start, outcome.end)
                if any(steady_holders(history, outcome, history.model_of[build], *span)):
                    yield Finding(2, "an old version answered, beside a current one", outcome)
