"""The last stop of every request."""

from collections import deque
from time import monotonic

from app.telemetry.logs import log_request
from app.telemetry.metrics import Metrics
from app.telemetry.record import Outcome, Record


class Reporter:
    def __init__(self, metrics: Metrics):
        self._metrics = metrics
        self.recent: deque[Record] = deque(maxlen=50)

    def report(self, record: Record) -> None:
        record.seconds = monotonic() - record.started
        record.outcome = record.outcome or Outcome.of(record.status)
        log_request(record)
        if record.is_inference:
            self._metrics.count_request(record)
            self.recent.append(record)
