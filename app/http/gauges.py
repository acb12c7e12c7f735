"""The metrics that are read off the fleet's status at each scrape."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

Reading = Callable[[dict[str, Any]], float | None]

_OF_FLEET: dict[str, tuple[str, Reading]] = {
    "queued_requests": ("Calls waiting for a slot.", lambda s: s["queued"]),
    "queue_longest_wait_seconds": ("The oldest one's wait.", lambda s: s["longest_wait_seconds"]),
    "cluster_up": (
        "1 while the cluster's store answers.",
        lambda s: s["cluster"]["state"] == "up" if "cluster" in s else None,
    ),
    "warnings": ("Things that status asks an operator to look at.", lambda s: len(s["warnings"])),
}
_OF_PROBLEM: dict[str, tuple[str, Reading]] = {
    "problem": ("1 while status warns of it.", lambda _: 1)
}
_OF_BACKEND: dict[str, tuple[str, Reading]] = {
    "backend_up": ("1 unless down or ejected.", lambda b: b["state"] == "up"),
    "backend_ejected": ("1 while ejected.", lambda b: b["state"] == "ejected"),
    "backend_draining": ("1 while draining.", lambda b: b["draining"]),
    "backend_paused": ("1 while paused, or outside its hours.", lambda b: b["paused"]),
    "backend_asleep": ("1 while down, if it can be woken.", lambda b: b["asleep"]),
    "inflight_requests": ("This replica's requests in flight.", lambda b: b["in_flight_here"]),
}
_OF_MODEL: dict[str, tuple[str, Reading]] = {
    "slots": ("Requests that it runs at once.", lambda m: m["slots"]),
    "model_loaded": ("1 while loaded.", lambda m: m["loaded"]),
    "tokens_per_second": ("The recent speed of one answer.", lambda m: m["tokens_per_second"]),
    "model_loads_total": ("Requests that had to load the model.", lambda m: m["loads"]),
    "affinity_hits_total": ("Requests sent to their cached prompt.", lambda m: m["affinity_hits"]),
}


class StatusCollector(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]):
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        backends = [([backend["name"]], backend) for backend in status["backends"]]
        models = [
            ([backend["name"], model["name"].lower()], model)
            for backend in status["backends"]
            for model in backend["models"]
            # Most models on a large fleet are idle, and each series costs time at every scrape.
            if model["loaded"] or model["loads"] or model["in_flight"] or model["tokens_per_second"]
        ]
        yield from _families(_OF_FLEET, [], [([], status)])
        problems = {(each["backend"], each["kind"]) for each in status["problems"]}
        yield from _families(_OF_PROBLEM, ["backend", "kind"], [([*each], {}) for each in problems])
        yield from _families(_OF_BACKEND, ["backend"], backends)
        yield from _families(_OF_MODEL, ["backend", "model"], models)


def _families(
    readings: dict[str, tuple[str, Reading]],
    labels: list[str],
    subjects: list[tuple[list[str], dict[str, Any]]],
) -> Iterator[Metric]:
    for name, (meaning, read) in readings.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"corral_{name}", meaning, labels=labels)
        for values, subject in subjects:
            if (value := read(subject)) is not None:
                family.add_metric(values, float(value))
        yield family
