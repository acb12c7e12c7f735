"""Whether, and where, a failed call is tried again."""

from dataclasses import dataclass

from app.fleet.catalog import Target
from app.ollama.faults import Fault
from app.scheduling.demand import Constraints

_SAME_AGAIN = (Fault.MISSING, Fault.BUSY, Fault.LOAD, Fault.UNEXPLAINED, Fault.UNREACHABLE)
"""Asking the same backend again at once would give the same result."""
DEAD_BACKEND = (Fault.UNREACHABLE, Fault.BROKEN, Fault.FROZEN)
_MOST_CRASHES = 2
"""A request that has killed two runners before it got anywhere is probably the cause."""


class RetryBudget:
    """Lets retries add a fifth to the traffic, plus ten a second, so that they cause no storm."""

    _PER_CALL, _PER_SECOND, _MOST = 0.2, 10.0, 100.0

    def __init__(self) -> None:
        self._balance = self._MOST
        self._updated = 0.0

    def earn(self) -> None:
        self._balance += self._PER_CALL

    def spend(self, now: float) -> bool:
        self._balance = min(self._balance + (now - self._updated) * self._PER_SECOND, self._MOST)
        self._updated = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


@dataclass(slots=True, eq=False)
class TargetState:
    """One model that may answer a call, and what has failed with it so far."""

    model: str
    constraints: Constraints
    is_fallback: bool
    failures: int = 0
    crashes: int = 0

    @classmethod
    def of(cls, targets: list[Target]) -> "list[TargetState]":
        return [cls(*target, is_fallback=index > 0) for index, target in enumerate(targets)]

    def failed_on(self, backend: str, fault: Fault, insists: bool) -> None:
        self.failures += 1
        self.crashes += fault is Fault.CRASH and self.constraints.digest is None
        if fault in _SAME_AGAIN and not insists:
            self.constraints = self.constraints._replace(barred=self.constraints.barred | {backend})
        else:
            self.constraints = self.constraints._replace(tried=self.constraints.tried | {backend})

    def is_spent(self, attempts: int) -> bool:
        return self.failures >= attempts or self.crashes >= _MOST_CRASHES
