"""How fast a model has been: on one backend, or over the whole fleet."""

_DECAY = 0.85
"""The weight that older measurements keep at each new one."""


class Ewma:
    """A recent total over a recent count, so that large samples weigh more than small ones."""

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
