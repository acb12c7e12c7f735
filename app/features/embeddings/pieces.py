"""Cuts a list of texts into pieces as backends come free, so that faster ones take more."""

from collections.abc import Callable, Sequence

from app.scheduling.state import Runner

_FIRST_PIECES = 32
"""A backend of unknown speed gets this fraction of an equal share."""
_OF_THE_REST = 3
"""A backend gets this fraction of its share of what is left, so that all end together."""
_SMALLEST = 150
"""No piece is a smaller fraction of a backend's whole share, since each request has its cost."""
_LARGEST = 512
_SHORTEST_IN_A_CROWD, _LONGEST_IN_A_CROWD = 0.25, 1.0
"""Seconds of work."""
_CHARACTERS_A_TEXT = 20
"""What a text costs beyond its length."""


class Pieces:
    def __init__(self, texts: Sequence[str], runners: Sequence[Runner], calls: Callable[[], int]):
        """`calls` counts the calls that share these runners, this one included."""
        self._calls = calls
        self.texts = texts
        self._runners = runners
        self._total = self._left = sum(map(len, texts)) + _CHARACTERS_A_TEXT * len(texts)
        self._next = 0

    def __bool__(self) -> bool:
        return self._next < len(self.texts)

    def take(self, runner: Runner | None) -> range:
        """At least one text."""
        if runner and runner.speed.per_character.value:
            wanted = self._share(runner) * max(self._left / _OF_THE_REST, self._total / _SMALLEST)
            # Other calls keep the fleet busy, so small pieces would only add their cost.
            calls, a_second = self._calls(), 1 / runner.speed.per_character.value
            least = a_second * _SHORTEST_IN_A_CROWD if calls > len(self._runners) else 0
            wanted = max(wanted, least, min(wanted * calls, a_second * _LONGEST_IN_A_CROWD))
        else:
            wanted = self._left * self._calls() / len(self._runners) / _FIRST_PIECES
        start, stop = self._next, self._left - wanted
        while self and self._next - start < _LARGEST and (self._left > stop or self._next == start):
            self._left -= len(self.texts[self._next]) + _CHARACTERS_A_TEXT
            self._next += 1
        return range(start, self._next)

    def _share(self, runner: Runner) -> float:
        """One of unknown speed is taken to be as fast as this one."""
        own = runner.speed.per_character.value
        runners = {*self._runners, runner}
        speeds = (own / (each.speed.per_character.value or own) for each in runners)
        return 1 / sum(speeds)
