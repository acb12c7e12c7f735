"""How many tokens a runner takes when a request sets no `num_ctx`.

Only `/api/ps` tells, and it shows whatever the model was last loaded at. So a length is certain
only if a request without `num_ctx` ran just before, and only until the model is unloaded.
"""

from dataclasses import dataclass
from math import inf

_LEAST_USUAL = 2048
_REMEMBERED_FOR = 3600.0
"""The server may have been changed meanwhile, and would get no long prompt to show that."""


@dataclass(slots=True)
class ContextLength:
    default: int | None = None
    is_certain: bool = False
    doubted_from: float = inf
    """From then on a long prompt is tried there, whatever `default` says."""
    unforeseen: int = 0
    """The most tokens that the model's template has been seen to add."""
    is_shared: bool = False
    """All of its slots draw on one context, as llama.cpp's do by default."""
    _ran_at: float = inf
    _num_ctx_used_at: float = 0

    @property
    def is_confirmed(self) -> bool:
        return self.doubted_from == inf

    def believed(self, now: float) -> int | None:
        return self.default if now < self.doubted_from else None

    def remembered(self, length: int, now: float) -> None:
        self.default, self.doubted_from, self.is_certain = length, now + _REMEMBERED_FOR, False

    def ran(self, sent: float, now: float) -> None:
        """A request without `num_ctx` has had the model loaded."""
        if sent > self._num_ctx_used_at:
            self._ran_at = min(self._ran_at, now)

    def num_ctx_used(self, now: float) -> None:
        self._ran_at, self._num_ctx_used_at = inf, now

    def has_run_before(self, asked: float) -> bool:
        return self._ran_at < asked

    def guessed(self, length: int | None, now: float) -> None:
        self._ran_at = inf
        if length:
            self.remembered(length, now)

    def listed(self, length: int | None, asked: float, is_fixed: bool) -> None:
        if is_fixed or self.has_run_before(asked):
            self.default, self.is_certain = length, bool(length)
            self._ran_at = self.doubted_from = inf
        elif not (self.default or self._num_ctx_used_at) and (length or 0) >= _LEAST_USUAL:
            self.remembered(length or 0, asked)
