"""Takes each request's result to the log, the metrics and status."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from app.telemetry.logs import log_requests
from app.telemetry.metrics import Metrics
from app.telemetry.results import Outcome, RequestResult

_GATHER_FOR = 0.1
_FAILURES = (Outcome.REJECTED, Outcome.ERROR, Outcome.TIMEOUT, Outcome.CANCELLED)
_KINDS_KEPT = 25
_LEAST_PATIENCE = 1.0
"""A caller who gives up sooner, or after the first token, has not been failed."""


class Repeats(NamedTuple):
    latest: RequestResult
    times: int


class Reporter:
    """Logs and counts requests a few at a time, which costs a fraction of doing each alone."""

    def __init__(self, metrics: Metrics):
        self._metrics = metrics
        self._listeners: list[Callable[[RequestResult], None]] = []
        self._pending: list[RequestResult] = []
        self._recent: deque[RequestResult] = deque(maxlen=50)
        # Apart, so that a flood of refusals cannot push out the errors.
        self._failures = {outcome: dict[Hashable, Repeats]() for outcome in _FAILURES}

    def subscribe(self, listener: Callable[[RequestResult], None]) -> None:
        """It hears of each result at once."""
        self._listeners.append(listener)

    def report(self, result: RequestResult) -> None:
        for listener in self._listeners:
            listener(result)
        if not self._pending:
            asyncio.get_running_loop().call_later(_GATHER_FOR, self.flush)
        self._pending.append(result)

    def recent(self) -> list[RequestResult]:
        """Latest first."""
        self.flush()
        return [*reversed(self._recent)]

    def failures(self) -> list[Repeats]:
        """Latest first."""
        self.flush()
        failures = (each for kinds in self._failures.values() for each in kinds.values())
        return sorted(failures, key=lambda e: -e.latest.context.started - e.latest.seconds)

    def flush(self) -> None:
        results, self._pending = self._pending, []
        for result in results:
            if result.context.step:
                self._metrics.count_step(result)
            if result.is_inference:
                self._metrics.count_request(result)
                self._recent.append(result)
            if is_failure(result):
                self._note_failure(result)
        log_requests(results)

    def _note_failure(self, result: RequestResult) -> None:
        kinds, context = self._failures[result.outcome], result.context
        causes = frozenset(each.failure for each in result.attempts)
        kind = (
            context.sender,
            context.path,
            result.asked_model,
            result.status,
            result.error,
            causes,
        )
        kinds[kind] = Repeats(result, 1 + (kinds.pop(kind).times if kind in kinds else 0))
        if len(kinds) > _KINDS_KEPT:
            del kinds[next(iter(kinds))]


def is_failure(result: RequestResult) -> bool:
    """Of work for a model, a change to one, or a wrong path. A step's is told in its pipeline's."""
    if result.outcome not in _FAILURES or result.context.step:
        return False
    if result.outcome is Outcome.CANCELLED:
        has_waited = result.first_token_seconds is None and result.seconds >= _LEAST_PATIENCE
        return result.is_inference and has_waited
    is_change = result.asked_model and result.context.path != "/api/show"
    is_wrong_path = result.status == 404 and result.error and not result.asked_model
    return bool(result.is_inference or is_change or is_wrong_path)
