"""How many requests a backend runs at once for a model. Ollama does not say, so it is learned.

The count only rises on proof that so many ran together. To get the chance of proof, the
scheduler sends one request more than the count: a slot probe.
"""

from collections import deque
from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import NamedTuple, Self

from app.protocol.replies import Usage
from app.scheduling.estimates.timeline import Timeline

_MIN_OVERLAP = 0.010
_MISSES_TO_SETTLE = 3
_BLIND_PROBES_TO_TEST = 2
_TELLING_WAIT = 0.25
"""A probe that was ahead for less than this may just have been in Ollama's work before the slot."""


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
    """The replies give no sign, and neither did test requests."""


class SlotLearner:
    """One runner's slot count, and the evidence for it."""

    def __init__(self, configured: int | None):
        self.is_being_tested = False
        """The runner takes no calls while its slots are counted with test requests."""
        self.resets = 0
        self._last_sent_ahead = -1.0
        self._baseline: dict[Timeline, int] = {}
        self.reset(configured)

    def reset(self, configured: int | None) -> None:
        self.count = configured or 1
        self.source = SlotSource.CONFIGURED if configured else SlotSource.LEARNING
        self.resets += 1
        self._spans: deque[Span] | None = None
        self._misses = 0
        self._blind_probes = 0

    def wants_probe(self, running: Iterable[Timeline]) -> bool:
        """Not behind one that was seen to wait, so that the slot comes free for whoever is due."""
        return self.source is not SlotSource.LEARNED and not any(
            each.probed_slot_count == self.count
            and each.demand.streams
            and each.started - each.granted >= _TELLING_WAIT
            and not 0 < each.first_byte_at < each.started
            for each in running
        )

    def sent_ahead(self, now: float) -> None:
        self._last_sent_ahead = now

    def count_concurrent_streams(self, running: Collection[Timeline]) -> None:
        """At each token of a probe, counts the streams that kept going since the last began."""
        if any(each.chunks_received and each not in self._baseline for each in running):
            self._baseline = {
                each: each.chunks_received for each in running if each.chunks_received
            }
        else:
            # Two more tokens each, since one may have been on its way at the baseline.
            self.saw_at_once(
                sum(each.chunks_received >= then + 2 for each, then in self._baseline.items())
            )

    def stream_ended(self) -> None:
        self._baseline = {}

    def learn(self, request: Timeline, usage: Usage, now: float, is_shared: bool) -> None:
        """From a complete reply. On a shared runner, another replica's probe may overlap it."""
        if self.source is SlotSource.CONFIGURED:
            return
        may_overlap_a_probe = is_shared or self._last_sent_ahead >= request.granted
        if may_overlap_a_probe and (span := Span.of(usage, request.granted, now)):
            self.saw_span(span)
        if request.probed_slot_count != self.count or request.is_cold:
            return
        if request.demand.generates:
            self._judge_probe(request, usage, now)

    def saw_at_once(self, count: int) -> None:
        if count > self.count and self.source is not SlotSource.CONFIGURED:
            self.count, self.source = count, SlotSource.LEARNING
            self._misses = self._blind_probes = 0

    def saw_span(self, span: Span) -> None:
        if self._spans is None:
            self._spans = deque()
        self._spans.append(span)
        if len(self._spans) > 4 * self.count + 8:
            self._spans.popleft()
        if len(self._spans) > self.count:
            self.saw_at_once(most_at_once(self._spans))

    def probe_gave_no_sign(self) -> None:
        self._blind_probes += 1

    def begin_test(self) -> bool:
        """Does so only if probes have given no sign."""
        is_due = self.source is SlotSource.LEARNING and self._blind_probes >= _BLIND_PROBES_TO_TEST
        if self.is_being_tested or not is_due:
            return False
        self.is_being_tested = True
        return True

    def tested(self, at_least: int | None, is_exact: bool) -> None:
        self.is_being_tested, self._blind_probes = False, 0
        if at_least and self.source is not SlotSource.CONFIGURED:
            self.count = max(self.count, at_least)
            self.source = SlotSource.LEARNED if is_exact else SlotSource.UNKNOWN

    def _judge_probe(self, probe: Timeline, usage: Usage, now: float) -> None:
        ahead_for = probe.started - probe.granted
        if usage.answer_seconds:
            began = now - usage.prompt_seconds - usage.answer_seconds
            telling = min(_TELLING_WAIT, max(5 * usage.load_seconds, 2 * _MIN_OVERLAP))
            if ahead_for >= telling and began >= probe.started - min(ahead_for, _TELLING_WAIT) / 5:
                self._probe_waited()
            return
        margin = 2 * abs(probe.first_byte_at - probe.started)
        if probe.chunks_received and ahead_for >= _TELLING_WAIT + margin:
            self._probe_waited()
        else:
            self.probe_gave_no_sign()

    def _probe_waited(self) -> None:
        """A probe did not start until another request had ended."""
        self._misses += 1
        if self._misses >= _MISSES_TO_SETTLE:
            self.source = SlotSource.LEARNED
