"""Holds a history to the promises in docs/architecture.md. No check looks inside Corral."""

from collections.abc import Iterator

from simulation.checks import answers, bills, failures, fleet, owners, prompts, upkeep, waiting
from simulation.checks.findings import Finding
from simulation.history import History

_CHECKS = (
    answers.whole_and_correct,
    answers.one_current_build,
    prompts.cut_only_if_it_fits_nowhere,
    failures.documented_causes,
    failures.lookups_move,
    bills.usage_is_what_was_given,
    upkeep.nobody_without_a_key,
    fleet.last_word,
    fleet.kept_models_stay,
    fleet.healthy_machines_are_not_blamed,
    owners.a_pause_gives_the_machine_back,
    owners.hooks_run_only_when_due,
    waiting.turns_are_kept,
    waiting.no_idle_slot,
    waiting.no_needless_work,
    upkeep.history_is_true,
    upkeep.nothing_is_left,
    upkeep.nothing_private_is_shown,
)


def check(history: History) -> Iterator[Finding]:
    for each in _CHECKS:
        yield from each(history)
