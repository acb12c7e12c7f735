"""How fast a model has been: on one backend, or over the whole fleet."""

from dataclasses import dataclass, field

from app.protocol.replies import Usage
from app.scheduling.estimates.timeline import Timeline

_DECAY = 0.85
"""The weight that older measurements keep at each new one."""
_LONGEST_ROUND_TRIP = 0.1
"""More than this is a client that reads slowly."""


@dataclass(slots=True)
class Ewma:
    """A moving average of a ratio, in which large samples weigh more than small ones."""

    value: float = 0
    """Zero until measured."""
    _total: float = 0
    _count: float = 0

    def add(self, total: float, count: float = 1) -> None:
        if total > 0 and count > 0:
            self._total = self._total * _DECAY + total
            self._count = self._count * _DECAY + count
            self.value = self._total / self._count


@dataclass(slots=True)
class SpeedStats:
    per_token: Ewma = field(default_factory=Ewma)
    per_character: Ewma = field(default_factory=Ewma)
    load: Ewma = field(default_factory=Ewma)
    overhead: Ewma = field(default_factory=Ewma)
    """Seconds of a request spent before it takes a slot."""
    slot_time: Ewma = field(default_factory=Ewma)
    answer_tokens: Ewma = field(default_factory=Ewma)
    tokens_per_character: Ewma = field(default_factory=Ewma)
    measured_at: float = 0
    busy_seconds: float = 0
    """Spent answering, since an unmeasured backend was last tried."""

    def is_known(self, generates: bool) -> bool:
        return bool((self.per_token if generates else self.per_character).value)


def learn_speed(
    here: SpeedStats, fleet: SpeedStats, request: Timeline, usage: Usage, now: float
) -> None:
    prompt_seconds, answer_seconds = usage.prompt_seconds, usage.answer_seconds
    is_preload = not request.demand.prompt.size and not usage.answer_tokens
    is_plain = not (request.is_cold or request.probed_slot_count or request.shares_backend)
    if request.is_cold and (usage.load_seconds or is_preload):
        for speed in () if request.shares_backend else (here, fleet):
            speed.load.add(usage.load_seconds or now - request.granted)
    elif usage.load_seconds and not request.shares_backend:
        on_the_wire = min(max(now - request.granted - usage.total_seconds, 0), _LONGEST_ROUND_TRIP)
        here.overhead.add(usage.load_seconds + on_the_wire)
    elif answer_seconds and is_plain:
        here.overhead.add(max(now - request.granted - prompt_seconds - answer_seconds, 1e-6))

    if not answer_seconds:
        if (request.is_cold and not usage.load_seconds) or request.queued_upstream or is_preload:
            return  # with no timings in the reply, a load or a wait would pass for work
        if not request.demand.generates:
            prompt_seconds = now - max(request.started, request.granted + usage.load_seconds)
        elif request.chunks_received > 1:
            prompt_seconds = request.first_byte_at - request.started
            answer_seconds = now - request.first_byte_at
        else:
            answer_seconds = now - request.started

    here.measured_at = now
    fleet.answer_tokens.add(usage.answer_tokens)
    fleet.busy_seconds += prompt_seconds + answer_seconds
    unread = request.demand.prompt.size - cached_size(request, usage)
    for speed in (here, fleet):
        speed.slot_time.add(prompt_seconds + answer_seconds)
        speed.per_token.add(answer_seconds, usage.answer_tokens)
        speed.per_character.add(prompt_seconds, unread)


def cached_size(request: Timeline, usage: Usage) -> int:
    """In characters: what the reply says, or else what was expected."""
    if usage.cached_tokens is None or not usage.prompt_tokens:
        return request.cached_size
    return request.demand.prompt.size * usage.cached_tokens // usage.prompt_tokens
