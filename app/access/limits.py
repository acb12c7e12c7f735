"""Limits on concurrency and rate, for each client and each of its users."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from math import ceil
from time import monotonic
from typing import NamedTuple

from app.protocol.errors import ApiError
from app.settings.schema import Limits


class Subject(NamedTuple):
    """Whom some limits apply to."""

    client: str
    user: str
    """Empty for the client as a whole."""
    limits: Limits

    def __str__(self) -> str:
        return f"user {self.user} of client {self.client}" if self.user else f"client {self.client}"


class LimitReached(ApiError):
    """The request was refused before anything was done for it."""


def too_many_at_once(subject: Subject) -> ApiError:
    limit = f"{subject.limits.max_concurrent} requests at once (max_concurrent)"
    return LimitReached(429, f"{subject} is at its limit of {limit}", retry_after=1)


def too_many_a_minute(subject: Subject, wait: float) -> ApiError:
    limit = f"{subject.limits.requests_per_minute} requests a minute (requests_per_minute)"
    return LimitReached(
        429, f"{subject} is at its limit of {limit}", retry_after=max(ceil(wait), 1)
    )


@dataclass(slots=True)
class Meter:
    running: int = 0
    started: deque[float] = field(default_factory=deque)

    def admit(self, subject: Subject, now: float) -> None:
        limits = subject.limits
        while self.started and self.started[0] <= now - 60:
            self.started.popleft()
        if limits.max_concurrent and self.running >= limits.max_concurrent:
            raise too_many_at_once(subject)
        if limits.requests_per_minute:
            if len(self.started) >= limits.requests_per_minute:
                oldest = self.started[-limits.requests_per_minute]  # it may have been lowered
                raise too_many_a_minute(subject, oldest + 60 - now)
            self.started.append(now)
        self.running += 1

    def is_idle(self, now: float) -> bool:
        return not self.running and not (self.started and self.started[-1] > now - 60)


class Limiter:
    def __init__(self) -> None:
        self._meters: dict[tuple[str, str], Meter] = {}
        self._swept = monotonic()

    @asynccontextmanager
    async def admit(self, subject: Subject) -> AsyncIterator[None]:
        if (now := monotonic()) - self._swept > 60:  # users come and go
            self._meters = {key: m for key, m in self._meters.items() if not m.is_idle(now)}
            self._swept = now
        meter = self._meters.setdefault(subject[:2], Meter())
        meter.admit(subject, now)
        try:
            yield
        except LimitReached:  # the client's, which must not use up its user's minute
            if now in meter.started:
                meter.started.remove(now)
            raise
        finally:
            meter.running -= 1
