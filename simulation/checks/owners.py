"""Promise 12: a paused machine is left alone, and none is woken or put to sleep without cause."""

from collections.abc import Iterator

from simulation.checks.evidence import CORRAL_AWAY, NOTICED_WITHIN, faults
from simulation.checks.findings import Finding
from simulation.history import History
from simulation.setup import SLEEPS_AFTER

_TAKES_EFFECT = 0.6
"""Hours are looked at twice a second."""
_UNLOADED_WITHIN = 3.0


def a_pause_gives_the_machine_back(history: History) -> Iterator[Finding]:
    outcomes = {each.ask.id: each for each in history.outcomes}
    for pause in (each for each in history.periods if each.what == "surely paused"):
        name, start, end = pause.subject, pause.start + _TAKES_EFFECT, pause.end
        if history.during(pause.start - 1, start, "hold up Corral") or faults(
            history, name, pause.start - NOTICED_WITHIN, end
        ):
            continue  # what was sent before may arrive after
        own = [each for each in history.visits if each.machine == name and each.is_work]
        for visit in (each for each in own if each.request and start < each.start < end):
            if outcomes[visit.request].start > start:
                yield Finding(12, "a paused machine got new work", outcomes[visit.request])
        for when, whose, loaded in history.loaded_at_resume:
            is_idle = all(e.end < when - _UNLOADED_WITHIN or e.start > when for e in own)
            is_calm = not history.during(
                pause.start, when, *CORRAL_AWAY, "hold up Corral", "change", "sync"
            )
            if (
                whose == name
                and start + _UNLOADED_WITHIN < when <= end
                and is_idle
                and is_calm
                and loaded
            ):
                yield Finding(12, "a paused machine kept its models", None, f"{name} at {when}")


def hooks_run_only_when_due(history: History) -> Iterator[Finding]:
    woken: set[str] = set()
    for when, name, hook in history.hooks:
        pauses = history.during(when, when, "surely paused", subject=name)
        is_held_up = history.during(when - 1, when, "hold up Corral")
        if any(each.start + _TAKES_EFFECT < when for each in pauses) and not is_held_up:
            yield Finding(12, f"a paused machine's {hook} hook ran", None, f"{name} at {when}")
        if hook == "wake":
            woken.add(name)
            asks = (each for each in history.outcomes if each.start <= when <= each.end + 0.1)
            if all(each.ask.is_lookup for each in asks) and not is_held_up:
                yield Finding(12, "a machine was woken for nobody", None, f"{name} at {when}")
        elif name not in woken:
            yield Finding(12, "a machine that Corral did not wake was put to sleep", None, name)
        else:
            woken.remove(name)
            own = (e for e in history.visits if e.machine == name and e.is_work and e.request)
            if any(each.start < when and each.end > when - SLEEPS_AFTER + 1 for each in own):
                yield Finding(12, "a machine in use was put to sleep", None, f"{name} at {when}")
