"""How fast a model has been: on one backend, or over the whole fleet."""

from app.ollama.replies import Usage
from app.scheduling.timeline import Timeline

_DECAY = 0.85
"""The weight that older measurements keep at each new one."""


class Ewma:
    """A moving average of a ratio, in which large samples weigh more than small ones."""

    __slots__ = ("_count", "_total", "value")

    def __init__(self) -> None:
        self._total = self._count = 0.0
        self.value = 0.0
        """Zero until measured."""

    def add(self, total: float, count: float = 1) -> None:
        if total > 0 and count > 0:
            self._total = self._total * _DECAY + total
            self._count = self._count * _DECAY + count
            self.value = self._total / self._count


class SpeedStats:
    __slots__ = ("answer_tokens", "load", "overhead", "per_character", "per_token", "slot_time")

    def __init__(self) -> None:
        self.per_token = Ewma()
        self.per_character = Ewma()
        self.load = Ewma()
        self.overhead = Ewma()
        """Seconds of a request spent before it takes a slot."""
        self.slot_time = Ewma()
        self.answer_tokens = Ewma()


def learn_speed(
    here: SpeedStats, fleet: SpeedStats, request: Timeline, usage: Usage, now: float
) -> None:
    prompt_seconds, answer_seconds = usage.prompt_seconds, usage.answer_seconds
    if answer_seconds:
        (here.load if request.is_cold else here.overhead).add(usage.load_seconds)
        if request.is_cold:
            fleet.load.add(usage.load_seconds)
    elif request.is_cold or request.is_ahead:
        return  # with no timings in the reply, a load or a wait would pass for work
    elif not request.demand.generates:
        prompt_seconds = now - request.started
    elif request.chunks_received > 1:
        prompt_seconds = request.first_byte_at - request.started
        answer_seconds = now - request.first_byte_at
    else:
        answer_seconds = now - request.started

    here.slot_time.add(prompt_seconds + answer_seconds)
    fleet.answer_tokens.add(usage.answer_tokens)
    for speed in (here, fleet):
        speed.per_token.add(answer_seconds, usage.answer_tokens)
        speed.per_character.add(prompt_seconds, request.demand.prompt.size - request.cached_size)
