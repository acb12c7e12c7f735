"""A broken promise, and the story of the request that shows it."""

from typing import NamedTuple

from simulation.history import History, Outcome
from simulation.scenes import Ask


class Finding(NamedTuple):
    promise: int
    """Zero for an exception inside Corral."""
    what: str
    outcome: Outcome | None = None
    detail: str = ""

    def story(self, history: History) -> str:
        lines = [f"promise {self.promise}: {self.what}. {self.detail}"]
        if outcome := self.outcome:
            lines += [
                f"  {_unusual(outcome.ask)}",
                *(f"  {line}" for line in _timeline(outcome, history)),
            ]
        return "\n".join([*lines, f"  in: {history.setup}"])


def _unusual(ask: Ask) -> str:
    usual = vars(Ask())
    return ", ".join(
        f"{k}={v}" for k, v in vars(ask).items() if v != usual[k] or k in ("path", "model")
    )


def _timeline(outcome: Outcome, history: History) -> list[str]:
    start, end, reply = outcome.start, outcome.end, outcome.reply
    told = [
        (start, f"the client sends it, at {start:.3f}"),
        (end, f"the client has {reply.status}, {reply.ending}: {reply.body[-160:]!r}"),
    ]
    for each in history.during(start - 10, end):
        told.append((each.start, f"{each.what} {each.subject}, until {each.end - start:+.3f}"))
    for visit in history.visits_of[outcome.ask.id][:12]:
        ending = "is stopped" if visit.was_stopped else "ends"
        served = f"{visit.machine} serves {visit.path} for {visit.model}"
        told.append((visit.start, f"{served}, which {ending} at {visit.end - start:+.3f}"))
    for when, text in history.log:
        if start <= when <= end and not text.startswith(("requests", "the default contexts")):
            told.append((when, f"Corral logs: {text[:160]}"))
    return [f"{when - start:+8.3f} {text}" for when, text in sorted(told)]
