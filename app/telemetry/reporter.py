"""Takes each request's result to the log, the metrics and status."""

import asyncio
from collections import deque
from collections.abc import Callable

from app.telemetry.logs import log_requests
from app.telemetry.metrics import Metrics
from app.telemetry.results import RequestResult

_GATHER_FOR = 0.02


class Reporter:
    """Logs and counts requests a few at a time, which costs a fraction of doing each alone."""

    def __init__(self, metrics: Metrics):
        self._metrics = metrics
        self._listeners: list[Callable[[RequestResult], None]] = []
        self._pending: list[RequestResult] = []
        self._recent: deque[RequestResult] = deque(maxlen=50)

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

    def flush(self) -> None:
        results, self._pending = self._pending, []
        for result in results:
            if result.context.step:
                self._metrics.count_step(result)
            if result.is_inference:
                self._metrics.count_request(result)
                self._recent.append(result)
        log_requests(results)
