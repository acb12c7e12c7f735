"""Takes each request's result to the log, the metrics and status."""

import asyncio
from collections import deque
from collections.abc import Callable

from app.telemetry.logs import log_requests
from app.telemetry.metrics import Metrics
from app.telemetry.results import Outcome, RequestResult

_GATHER_FOR = 0.02
_FAILURES = (Outcome.REJECTED, Outcome.ERROR, Outcome.TIMEOUT)


class Reporter:
    """Logs and counts requests a few at a time, which costs a fraction of doing each alone."""

    def __init__(self, metrics: Metrics):
        self._metrics = metrics
        self._listeners: list[Callable[[RequestResult], None]] = []
        self._pending: list[RequestResult] = []
        self._recent: deque[RequestResult] = deque(maxlen=50)
        # Apart, so that a flood of refusals cannot push out the errors.
        self._failures = {outcome: deque[RequestResult](maxlen=25) for outcome in _FAILURES}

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

    def failures(self) -> list[RequestResult]:
        """Latest first."""
        self.flush()
        failures = (result for kind in self._failures.values() for result in kind)
        return sorted(failures, key=lambda each: -each.context.started - each.seconds)

    def flush(self) -> None:
        results, self._pending = self._pending, []
        for result in results:
            if result.context.step:
                self._metrics.count_step(result)
            if result.is_inference:
                self._metrics.count_request(result)
                self._recent.append(result)
            if result.outcome in _FAILURES and _is_worth_keeping(result):
                self._failures[result.outcome].append(result)
        log_requests(results)


def _is_worth_keeping(result: RequestResult) -> bool:
    """Work for a model, or a change to one. A step's failure is told in its pipeline's."""
    is_change = result.asked_model and result.context.path != "/api/show"
    return bool(result.is_inference or is_change) and not result.context.step
