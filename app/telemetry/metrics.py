"""Counters and histograms. Gauges are read from the fleet's status at scrape time instead."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from app.telemetry.log_writer import writer
from app.telemetry.results import Outcome, RequestResult

# The library's default buckets end at ten seconds, where a model's work may just be starting.
_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 1800)


M = TypeVar("M", Counter, Histogram)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._by_backend: list[tuple[Counter | Histogram, Any]] = []

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return self._children(
                Counter(f"corral_{name}", meaning, labels, registry=self.registry), labels
            )

        def histogram(name: str, meaning: str, *labels: str) -> Callable[..., Histogram]:
            name = f"corral_{name}_seconds"
            return self._children(
                Histogram(name, meaning, labels, registry=self.registry, buckets=_BUCKETS), labels
            )

        self._requests = counter(
            "requests", "Inference requests.", "backend", "model", "client", "outcome"
        )
        self._tokens = counter("tokens", "Tokens used.", "backend", "model", "client", "kind")
        self._first_token = histogram(
            "time_to_first_token", "From arrival to the first byte.", "backend", "model"
        )
        self._duration = histogram(
            "request_duration", "From arrival to the end.", "backend", "model"
        )
        self._queue_wait = histogram("queue_wait", "Time spent queued.", "model")
        self._steps = histogram(
            "pipeline_step", "A step's time.", "pipeline", "step", "backend", "outcome"
        )
        self.failures = counter("failed_attempts", "Attempts that failed.", "backend", "fault")
        self.retries = counter("retries", "Calls started again after a failure.", "model")
        self.continuations = counter("continuations", "Cut streams carried on.", "model")
        self.preemptions = counter("preemptions", "Low-priority attempts that gave way.", "model")
        self.hedges = counter(
            "hedges", "Slow requests that a faster backend took on.", "model", "outcome"
        )
        self.split_calls = counter(
            "split_calls", "Embedding calls shared between backends.", "model"
        )
        self._choices = counter("choices", "Attempts, by why their backend was chosen.", "why")
        self._truncated = counter("truncated", "Prompts that were cut to fit.", "model", "client")
        self.fallbacks = counter("fallbacks", "Calls given to a fallback model.", "model")

    def snapshot(self) -> Collector:
        dropped = CounterMetricFamily(
            "corral_log_lines_dropped", "Lines that nobody read in time.", writer.lines_dropped
        )
        return _Snapshot([*self.registry.collect(), dropped])

    def forget(self, backend: str) -> None:
        """Removes the series of one that has left the fleet."""
        for metric, children in self._by_backend:
            metric.remove_by_labels({"backend": backend})
            children.cache_clear()

    def _children(self, metric: M, labels: Sequence[str]) -> Callable[..., M]:
        children = cache(metric.labels)  # labels() takes a lock and checks its arguments
        if "backend" in labels:
            self._by_backend.append((metric, children))
        return children

    def count_step(self, result: RequestResult) -> None:
        pipeline, step = result.context.pipeline, result.context.step
        self._steps(pipeline, step, result.backend, result.outcome).observe(result.seconds)

    def count_request(self, result: RequestResult) -> None:
        backend, model, client = result.backend, result.model, result.context.client
        self._requests(backend, model, client, result.outcome).inc()
        if not model:
            return
        if result.degraded and result.was_truncated:
            self._truncated(model, client).inc()
        self._queue_wait(model).observe(result.queue_seconds)
        for each in result.attempts:
            self._choices(each.why).inc()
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
