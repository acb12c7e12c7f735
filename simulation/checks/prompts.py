"""Promise 1 for prompts: one is cut or refused only if it fits nowhere, and as the settings say.

A prompt that is cut unseen gets the wrong answer, which `answers` finds.
"""

from collections.abc import Iterator

from simulation.checks.evidence import is_undisturbed, needed_models, steady_holders
from simulation.checks.findings import Finding
from simulation.history import History, Outcome
from simulation.setup import ALIASES

_DOUBTED_AFTER = 3600
"""A context that changed unseen is found by the next short request, or else after this long."""


def is_refusal(outcome: Outcome) -> bool:
    error = outcome.error or ""
    return "prompt is too long: " in error or (outcome.ask.extra == "bad" and "context" in error)


def cut_only_if_it_fits_nowhere(history: History) -> Iterator[Finding]:
    for outcome in history.outcomes:
        is_cut = outcome.was_told("truncated")
        if not (is_cut or is_refusal(outcome)):
            continue
        ask, tokens = outcome.ask, outcome.prompt_tokens
        asked = [each.machine for each in history.visits_of[ask.id]]
        asked += [
            name for name, each in history.machines.items() if each.kind in ("llama.cpp", "router")
        ]
        if not any(history.context_for(outcome, each) < tokens for each in asked):
            yield Finding(1, "a prompt was called too long, and no server had said so", outcome)
        alias = ALIASES.get(ask.model, {})
        refuses = alias.get("overflow", history.setup.settings["context"]["overflow"]) == "refuse"
        if is_cut and refuses:
            yield Finding(1, "a prompt was cut, although that is refused", outcome)
        if not is_undisturbed(history, outcome) or len(needed_models(ask)[0]) > 1:
            continue
        span = (needed_models(ask)[0][0], outcome.start, outcome.end, _DOUBTED_AFTER)
        holders = [machine for machine, _ in steady_holders(history, outcome, *span, needs=0)]
        if ask.texts < 32 and any(history.context_for(outcome, e.name) >= tokens for e in holders):
            yield Finding(1, "a prompt that fits somewhere was cut or refused", outcome)
        could_cut = ask.texts < 32 and any(each.kind == "ollama" for each in holders)
        if not (is_cut or refuses or ask.extra == "bad") and could_cut:
            yield Finding(1, "a prompt was refused, although it should be cut", outcome)
