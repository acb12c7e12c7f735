"""Says in status whose prompts have lately been cut, and what to do about it."""

from collections.abc import Iterator
from time import monotonic

from app.fleet.catalog import Catalog
from app.fleet.problems import Problem
from app.telemetry.results import RequestResult

_SHOWN_FOR = 3600.0
_MOST_SHOWN = 20


class Truncations:
    def __init__(self, catalog: Catalog):
        self._catalog = catalog
        self._last_cut: dict[tuple[str, str], float] = {}
        """By client and model, the latest last."""

    def note(self, result: RequestResult) -> None:
        if not (result.degraded and result.was_truncated and self._catalog.knows(result.model)):
            return
        who = result.context.sender
        self._last_cut.pop((who, result.model), None)
        self._last_cut[who, result.model] = monotonic()
        if len(self._last_cut) > _MOST_SHOWN:
            del self._last_cut[next(iter(self._last_cut))]

    def problems(self) -> Iterator[Problem]:
        remedy = "raise OLLAMA_CONTEXT_LENGTH or num_ctx, or set `context.overflow: refuse`"
        for (who, model), when in self._last_cut.items():
            if monotonic() < when + _SHOWN_FOR:
                text = f"{who}'s prompts for {model} are being cut to fit; {remedy}"
                yield Problem("truncated", "", text, model, who)
