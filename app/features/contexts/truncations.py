"""Says in status whose prompts have lately been cut, and what to do about it."""

from time import monotonic
from typing import Any

from app.fleet.catalog import Catalog
from app.fleet.problems import Problem
from app.runtime.services import Service
from app.telemetry.problems import Problems
from app.telemetry.results import RequestResult

_SHOWN_FOR = 3600.0
_MOST_SHOWN = 20


class Truncations(Service):
    def __init__(self, catalog: Catalog):
        self._catalog = catalog
        self._problems = Problems()
        self._last_cut: dict[tuple[str, str], float] = {}
        """By client and model, the latest last."""

    def note(self, result: RequestResult) -> None:
        if not (result.degraded and result.was_truncated and self._catalog.knows(result.model)):
            return
        context, model = result.context, result.model
        who = context.address if context.client == "anonymous" else context.client
        self._last_cut.pop(subject := (who, model), None)
        self._last_cut[subject] = monotonic()
        remedy = "raise OLLAMA_CONTEXT_LENGTH or num_ctx, or set `context.overflow: refuse`"
        self._problems.met(f"{who}'s prompts for {model} are being cut to fit; {remedy}", subject)
        self._forget_old()

    def add_to_status(self, status: dict[str, Any]) -> None:
        self._forget_old()
        status["problems"] += [
            Problem("truncated", "", e)._asdict() for e in self._problems.values()
        ]
        status["warnings"] += self._problems.values()

    def _forget_old(self) -> None:
        for subject, when in [*self._last_cut.items()]:
            if monotonic() > when + _SHOWN_FOR or len(self._last_cut) > _MOST_SHOWN:
                del self._last_cut[subject]
                self._problems.ended(subject)
