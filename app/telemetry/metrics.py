"""Counters and histograms. Gauges are read from the fleet's status at scrape time instead."""

from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.registry import Collector

from app.telemetry.record import Outcome, Record

# The library's default buckets end at ten seconds, where a model's work may just be starting.
_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 1800)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"corral_{name}", meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(
                f"corral_{name}_seconds", meaning, labels, registry=self.registry, buckets=_BUCKETS
            )

        # labels() takes a lock and checks its arguments, so each child is looked up once.
        self._requests = cache(
            counter(
                "requests", "Inference requests.", "backend", "model", "client", "outcome"
            ).labels
        )
        self._tokens = cache(
            counter("tokens", "Tokens used.", "backend", "model", "client", "kind").labels
        )
        self._first_token = cache(
            histogram(
                "time_to_first_token", "From arrival to the first byte.", "backend", "model"
            ).labels
        )
        self._duration = cache(
            histogram("request_duration", "From arrival to the end.", "backend", "model").labels
        )
        self._queue_wait = cache(histogram("queue_wait", "Time spent queued.", "model").labels)
        self._steps = cache(
            histogram(
                "pipeline_step", "A step's time.", "pipeline", "step", "backend", "outcome"
            ).labels
        )
        self.failures = counter("failed_attempts", "Attempts that failed.", "backend", "fault")
        self.retries = counter("retries", "Calls started again after a failure.", "model")
        self.continuations = counter("continuations", "Cut streams carried on.", "model")
        self.fallbacks = counter("fallbacks", "Calls given to a fallback model.", "model")

    def snapshot(self) -> Collector:
        return _Snapshot(list(self.registry.collect()))

    def count_step(self, record: Record) -> None:
        self._steps(record.pipeline, record.step, record.backend, record.outcome).observe(
            record.seconds
        )

    def count_request(self, record: Record) -> None:
        backend, model, client = record.backend, record.model, record.client
        self._requests(backend, model, client, record.outcome).inc()
        if not model:
            return
        self._queue_wait(model).observe(record.queue_seconds)
        if record.prompt_tokens:
            self._tokens(backend, model, client, "prompt").inc(record.prompt_tokens)
        if record.answer_tokens:
            self._tokens(backend, model, client, "completion").inc(record.answer_tokens)
        if record.first_token_seconds is not None:
            self._first_token(backend, model).observe(record.first_token_seconds)
        if record.outcome is Outcome.OK:
            self._duration(backend, model).observe(record.seconds)


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]):
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
