"""How fast a model has been: on one backend, or over the whole fleet."""

from dataclasses import dataclass, field
from math import exp

from app.protocol.replies import Usage
from app.scheduling.estimates.timeline import Timeline

_DECAY = 0.85
"""The weight that older measurements keep at each new one."""
_LONGEST_ROUND_TRIP = 0.1
"""More than this is a client that reads slowly."""
_RATE_WINDOW = 300.0
"""Seconds over which a model's popularity is averaged: Ollama's usual keep-alive."""
_PROMPTS_AVERAGED = 20
"""For the share of them that are sequels."""
_TWICE_AS_SLOW_AT = 200_000
"""Characters of context. Without this, a machine that had a long prompt would seem slow."""
_TEMPLATE = 100
"""Characters that every prompt costs. Otherwise a greeting would make reading seem very slow."""
_MOSTLY, _TELLING_SECONDS = 0.6, 0.25
"""A miss shows only if most of a prompt was expected, and reading it takes a noticeable time."""


@dataclass(slots=True)
class Ewma:
    """A moving average of a ratio, in which large samples weigh more than small ones."""

    value: float = 0
    """Zero until measured."""
    _total: float = 0
    _weight: float = 0

    def add(self, total: float, count: float = 1) -> None:
        if total > 0 and count > 0:
            self._total = self._total * _DECAY + total
            self._weight = self._weight * _DECAY + count
            self.value = self._total / self._weight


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
    sequels: float = 0.5
    """The share of prompts that go on from an earlier one."""
    measured_at: float = 0
    _calls: float = 0
    _called_at: float = 0

    def is_known(self, generates: bool) -> bool:
        return bool((self.per_token if generates else self.per_character).value)

    def was_called(self, now: float) -> None:
        self._calls, self._called_at = self.calls_a_minute(now) + 60 / _RATE_WINDOW, now

    def calls_a_minute(self, now: float) -> float:
        return self._calls * exp(min(self._called_at - now, 0) / _RATE_WINDOW)


def context_slowness(size: float) -> float:
    return 1 + max(size, 0) / _TWICE_AS_SLOW_AT


def learn_speed(
    here: SpeedStats, fleet: SpeedStats, request: Timeline, usage: Usage, now: float
) -> int | None:
    """Returns how much of the prompt was cached, if the reply shows that."""
    size, both = request.demand.prompt.size, (here, fleet)
    prompt_seconds, answer_seconds = _phases(request, usage, now)
    is_plain = not (request.is_cold or request.probed_slot_count or request.shares_backend)
    if request.is_cold and (load := _load_time(request, usage, here, fleet, now)):
        for speed in () if request.shares_backend else both:
            speed.load.add(load)
    elif usage.load_seconds and not request.shares_backend:
        on_the_wire = min(max(now - request.granted - usage.total_seconds, 0), _LONGEST_ROUND_TRIP)
        here.overhead.add(usage.load_seconds + on_the_wire)
    elif usage.answer_seconds and is_plain:
        here.overhead.add(max(now - request.granted - prompt_seconds - answer_seconds, 1e-6))
    if not (prompt_seconds or answer_seconds):
        return None

    here.measured_at, cached = now, _cached_size(request, usage, prompt_seconds, here)
    unread = size - (request.cached_size if cached is None else cached)
    fleet.answer_tokens.add(usage.answer_tokens)
    fleet.sequels += (request.demand.prompt.is_dialogue - fleet.sequels) / _PROMPTS_AVERAGED
    unread += _TEMPLATE * request.demand.generates
    writing = answer_seconds / context_slowness(size)
    reading = prompt_seconds / context_slowness(size - unread / 2)
    for speed in both:
        speed.slot_time.add(prompt_seconds + answer_seconds)
        speed.per_token.add(writing, usage.answer_tokens)
        speed.per_character.add(reading, unread)
    return cached


def _phases(request: Timeline, usage: Usage, now: float) -> tuple[float, float]:
    """The seconds of reading and of writing. Zero where a load or a wait would pass for work."""
    if usage.answer_seconds:
        return usage.prompt_seconds, usage.answer_seconds
    is_blurred = (request.is_cold and not usage.load_seconds) or request.queued_upstream
    if request.chunks_received > 1:
        reading = 0 if is_blurred else max(request.first_byte_at - request.started, 0)
        return reading, now - request.first_byte_at
    if is_blurred or not (request.demand.prompt.size or usage.answer_tokens):
        return 0, 0
    if request.demand.generates:
        return 0, now - request.started
    return now - max(request.started, request.granted + usage.load_seconds), 0


def _load_time(
    request: Timeline, usage: Usage, here: SpeedStats, fleet: SpeedStats, now: float
) -> float:
    size = request.demand.prompt.size
    if usage.load_seconds or not (size or usage.answer_tokens):
        return usage.load_seconds or now - request.granted
    reading = (here.per_character.value or fleet.per_character.value) * size
    waited = request.first_byte_at - request.granted if request.chunks_received > 1 else 0
    return waited - reading if 0 < reading < waited / 2 else 0


def _cached_size(request: Timeline, usage: Usage, seconds: float, here: SpeedStats) -> int | None:
    """If the reply does not say: a prompt that took as long as a cold one was not cached."""
    size, expected = request.demand.prompt.size, request.cached_size
    if usage.cached_tokens is not None and usage.prompt_tokens:
        return size * usage.cached_tokens // usage.prompt_tokens
    if expected <= size * _MOSTLY:
        return None
    cold = here.per_character.value * size * context_slowness(size / 2)
    return 0 if cold and seconds > max(cold * _MOSTLY, _TELLING_SECONDS) else None
