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

from app.telemetry.results import Outcome, RequestResult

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

    def count_step(self, result: RequestResult) -> None:
        pipeline, step = result.context.pipeline, result.context.step
        self._steps(pipeline, step, result.backend, result.outcome).observe(result.seconds)

    def count_request(self, result: RequestResult) -> None:
        backend, model, client = result.backend, result.model, result.context.client
        self._requests(backend, model, client, result.outcome).inc()
        if not model:
            return
        self._queue_wait(model).observe(result.queue_seconds)
        for each in result.attempts:
            if each.prompt_tokens:
                self._tokens(each.backend, each.model, client, "prompt").inc(each.prompt_tokens)
            if each.answer_tokens:
                self._tokens(each.backend, each.model, client, "completion").inc(each.answer_tokens)
        if result.first_token_seconds is not None:
            self._first_token(backend, model).observe(result.first_token_seconds)
        if result.outcome is Outcome.OK:
            self._duration(backend, model).observe(result.seconds)


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]):
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
