"""Each client's limits on concurrency and rate."""

from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from math import ceil
from time import monotonic

from app.errors import ApiError
from app.settings.schema import ClientSettings


def too_many_at_once(client: ClientSettings) -> ApiError:
    limit = f"{client.max_concurrent} requests at once (max_concurrent)"
    return ApiError(429, f"client {client.name} is at its limit of {limit}", retry_after=1)


def too_many_a_minute(client: ClientSettings, wait: float) -> ApiError:
    limit = f"{client.requests_per_minute} requests a minute (requests_per_minute)"
    message = f"client {client.name} is at its limit of {limit}"
    return ApiError(429, message, retry_after=max(ceil(wait), 1))


@dataclass(slots=True)
class Meter:
    running: int = 0
    started: deque[float] = field(default_factory=deque)

    def admit(self, client: ClientSettings, now: float) -> None:
        while self.started and self.started[0] <= now - 60:
            self.started.popleft()
        if client.max_concurrent and self.running >= client.max_concurrent:
            raise too_many_at_once(client)
        if client.requests_per_minute:
            if len(self.started) >= client.requests_per_minute:
                raise too_many_a_minute(client, self.started[0] + 60 - now)
            self.started.append(now)
        self.running += 1


class Limiter:
    def __init__(self) -> None:
        self._meters: defaultdict[str, Meter] = defaultdict(Meter)

    @asynccontextmanager
    async def admit(self, client: ClientSettings) -> AsyncIterator[None]:
        meter = self._meters[client.name]
        meter.admit(client, monotonic())
        try:
            yield
        finally:
            meter.running -= 1
