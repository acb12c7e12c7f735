"""How many requests a backend runs at once for a model. Ollama does not say, so it is learned.

The count only rises on proof that so many ran together. To get the chance of proof, the
scheduler sends one request more than the count: a trial.
"""

from collections import deque
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple, Self

from app.ollama.replies import Usage

_MIN_OVERLAP = 0.010
_MISSES_TO_SETTLE = 3
_BLIND_TRIALS_TO_PROBE = 2


class Span(NamedTuple):
    """A time during which a request certainly held a slot."""

    start: float
    end: float

    @classmethod
    def of(cls, usage: Usage, sent: float, received: float) -> Self | None:
        # Network delay can only shrink this span. Ending it at `received` would let a slow
        # reader stretch it, and one slot would look like several.
        start = received - usage.prompt_seconds - usage.answer_seconds
        end = sent + usage.total_seconds - _MIN_OVERLAP
        return cls(start, end) if usage.answer_seconds and start < end else None


def most_at_once(spans: Iterable[Span]) -> int:
    most = running = 0
    for _, step in sorted(edge for start, end in spans for edge in ((start, 1), (end, -1))):
        running += step
        most = max(most, running)
    return most


class SlotSource(StrEnum):
    CONFIGURED = "configured"
    LEARNING = "learning"
    LEARNED = "learned"
    UNKNOWN = "unknown"
    """The replies give no sign, and neither did a survey."""


class Slots:
    __slots__ = ("_blind_trials", "_misses", "_spans", "count", "source")

    def __init__(self, configured: int | None):
        self.count = configured or 1
        self.source = SlotSource.CONFIGURED if configured else SlotSource.LEARNING
        self._spans: deque[Span] | None = None
        self._misses = 0
        self._blind_trials = 0

    @property
    def needs_probe(self) -> bool:
        return self.source is SlotSource.LEARNING and self._blind_trials >= _BLIND_TRIALS_TO_PROBE

    def saw_at_once(self, count: int) -> None:
        if count > self.count and self.source is not SlotSource.CONFIGURED:
            self.count, self.source = count, SlotSource.LEARNING
            self._misses = self._blind_trials = 0

    def saw_span(self, span: Span) -> None:
        if self._spans is None:
            self._spans = deque()
        self._spans.append(span)
        if len(self._spans) > 4 * self.count + 8:
            self._spans.popleft()
        if len(self._spans) > self.count:
            self.saw_at_once(most_at_once(self._spans))

    def trial_waited(self) -> None:
        """A trial did not start until another request had ended."""
        self._misses += 1
        if self._misses >= _MISSES_TO_SETTLE and self.source is not SlotSource.CONFIGURED:
            self.source = SlotSource.LEARNED

    def trial_gave_no_sign(self) -> None:
        self._blind_trials += 1

    def postpone_probe(self) -> None:
        self._blind_trials = 0

    def probed(self, count: int | None) -> None:
        if self.source is not SlotSource.CONFIGURED:
            self.count = max(self.count, count or 1)
            self.source = SlotSource.LEARNED if count else SlotSource.UNKNOWN
