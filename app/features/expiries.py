"""Tells the operator when models that Ollama unloaded for being idle keep being loaded again."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import exp
from time import monotonic
from weakref import WeakKeyDictionary

from app.fleet.problems import Problem
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend
from app.telemetry.results import RequestResult

_EXPIRES_AFTER = 290.0
"""Ollama's five minutes, less a margin. Someone who has set less wants it so."""
_WINDOW = 6 * 3600
_LEAST_RELOADS, _NOTICEABLE, _LEAST_SHARE = 3.5, 1.0, 0.1
"""So many reloads, of so many seconds each, that took this share of the backend's time."""


@dataclass
class _Record:
    ended: dict[str, float] = field(default_factory=dict)
    """When each model last answered."""
    loaded_at: float = 0
    reloads: float = 0
    lost: float = 0
    total: float = 0
    updated: float = 0


class Expiries:
    """A load counts only if nothing else can explain it: no other load, restart or pause."""

    def __init__(self, pool: BackendPool):
        self._pool = pool
        self._records: WeakKeyDictionary[Backend, _Record] = WeakKeyDictionary()

    def note(self, result: RequestResult) -> None:
        for attempt in result.attempts:
            backend = self._pool.backends.get(attempt.backend)
            if backend is None or attempt.model not in backend.runners:
                continue
            record = self._records.get(backend) or self._records.setdefault(backend, _Record())
            record.total += attempt.ended - attempt.began
            if load := attempt.phases.load:
                since = record.ended.get(attempt.model, 0)
                other_causes = record.loaded_at, backend.health.up_since, backend.out_since
                if max(other_causes) < since < attempt.began - _EXPIRES_AFTER:
                    kept = exp((record.updated - attempt.ended) / _WINDOW)
                    record.total *= kept if record.reloads else 1
                    record.reloads = record.reloads * kept + 1
                    record.lost = record.lost * kept + load
                    record.updated = attempt.ended
                record.loaded_at = attempt.began
            record.ended[attempt.model] = attempt.ended

    def problems(self) -> Iterator[Problem]:
        for backend, record in self._records.items():
            reloads = record.reloads * exp((record.updated - monotonic()) / _WINDOW)
            is_costly = record.lost > max(_NOTICEABLE * record.reloads, _LEAST_SHARE * record.total)
            if reloads > _LEAST_RELOADS and is_costly and backend in self._pool:
                cause = f"{backend.name} keeps loading models that it had unloaded for being idle"
                advice = "set OLLAMA_KEEP_ALIVE=24h there, or list them in its `keep_loaded`"
                yield Problem("expiry", backend.name, f"{cause}; {advice}")
