"""Merges several backends' progress lines into one series that makes sense on one bar."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

Line = dict[str, Any]


class MergedProgress:
    def __init__(self, targets: Collection[str]):
        self._working = set(targets)
        self._finished: set[str] = set()
        self._layers: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._layer_lines: dict[str, Line] = {}
        self._reached: defaultdict[str, set[str]] = defaultdict(set)

    def take(self, backend: str, line: Line) -> list[Line]:
        """The lines to pass on for this one. `success` is never among them."""
        digest, status = line.get("digest"), str(line.get("status", ""))
        if isinstance(digest, str) and isinstance(line.get("total"), int):
            completed = line.get("completed")
            self._layers[digest][backend] = completed if isinstance(completed, int) else 0
            self._layer_lines[digest] = line
            return [self._average(digest)]
        if status == "success":
            return []
        # A step is announced when the last backend gets there, and so only once.
        self._reached[status].add(backend)
        if self._reached[status] >= self._working:
            del self._reached[status]
            return [line]
        return []

    def end(self, backend: str, succeeded: bool) -> list[Line]:
        self._working.discard(backend)
        if succeeded:
            self._finished.add(backend)
        return [] if self._working or not self._finished else [*map(self._average, self._layers)]

    def _average(self, digest: str) -> Line:
        line, done = self._layer_lines[digest], self._layers[digest]
        total = sum(done.get(name, 0) for name in self._working)
        total += line["total"] * len(self._finished)
        return line | {"completed": total // (len(self._working) + len(self._finished))}
