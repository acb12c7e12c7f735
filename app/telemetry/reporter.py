"""The last stop of every request."""

import asyncio
from collections import deque
from time import monotonic

from app.telemetry.logs import log_requests
from app.telemetry.metrics import Metrics
from app.telemetry.record import Outcome, Record

_GATHER_FOR = 0.02


class Reporter:
    """Logs and counts requests a few at a time, which costs a fraction of doing each alone."""

    def __init__(self, metrics: Metrics):
        self._metrics = metrics
        self._pending: list[Record] = []
        self._recent: deque[Record] = deque(maxlen=50)

    def report(self, record: Record) -> None:
        record.seconds = monotonic() - record.started
        if not self._pending:
            asyncio.get_running_loop().call_later(_GATHER_FOR, self.flush)
        self._pending.append(record)

    def recent(self) -> list[Record]:
        """Latest first."""
        self.flush()
        return [*reversed(self._recent)]

    def flush(self) -> None:
        records, self._pending = self._pending, []
        for record in records:
            record.outcome = record.outcome or Outcome.of(record.status)
            if record.step:
                self._metrics.count_step(record)
            if record.is_inference:
                self._metrics.count_request(record)
                self._recent.append(record)
        log_requests(records)
