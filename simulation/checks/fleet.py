"""Promises 7 and 8: backends hold what the operator wants, and healthy ones are not blamed."""

import re
from collections.abc import Iterator

from simulation.checks.evidence import faults
from simulation.checks.findings import Finding
from simulation.history import History, version

_BLAME = re.compile(r"(gpu-\d) (is down|is ejected|answers probes, but no request|gives garbage)")
_REMEMBERED_FOR = 60.0


def last_word(history: History) -> Iterator[Finding]:
    changed = {each.subject for each in history.periods if each.what == "change"}
    for name, machine in history.machines.items():
        first, *_, last = [held for _, whose, held in history.holdings if whose == name] * 2
        had = {model: version(build) for model, build in first.items()}
        wanted = {model: each for model, each in had.items() if model not in changed}
        for model, each in (wanted | history.wanted if machine.kind == "ollama" else had).items():
            if version(last.get(model)) != each:
                detail = f"{name} has {last.get(model)} of {model}, not {each}"
                yield Finding(7, "a backend does not have the operator's last word", None, detail)


def kept_models_stay(history: History) -> Iterator[Finding]:
    outcomes = {each.ask.id: each for each in history.outcomes}
    for visit in history.visits:
        is_kept = visit.model in history.machines[visit.machine].entry.get("keep_loaded", ())
        if visit.is_work and visit.keep_alive is not None and is_kept != (visit.keep_alive == -1):
            what = "a request unloads a kept model" if is_kept else "a model is kept unasked"
            yield Finding(7, what, outcomes.get(visit.request))


def healthy_machines_are_not_blamed(history: History) -> Iterator[Finding]:
    for when, text in history.log:
        if (found := _BLAME.search(text)) and not text.startswith("requests"):
            # A problem is logged again when a machine that had it is seen again.
            since = when - _REMEMBERED_FOR if found[2].startswith("is ") else 0
            if not faults(history, found[1], since, when):
                yield Finding(8, f"a healthy backend {found[2]}", None, f"{text} At {when:.3f}")
