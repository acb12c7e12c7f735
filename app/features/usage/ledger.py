"""Adds up usage in memory, and saves it twice a second, so that no stream waits for a disk."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from secrets import token_hex
from typing import Any

from app.access.keys import Keyring
from app.runtime.services import Service
from app.settings import SettingsRef
from app.settings.schema import ClientSettings
from app.storage.retention import RetentionClock
from app.storage.state import COUNTS, Counts, Spender, StateError, StateStore, UsageKey
from app.telemetry.problems import Problems
from app.telemetry.results import AttemptResult, Outcome, RequestContext, RequestResult

_SAVE_EVERY = 0.5
_PRUNE_EVERY = 3600.0
_READING_SHARE = 0.05
"""Of the time, for reading what has been spent. It is slow with tens of thousands of users."""
_MOST_UNSAVED = 100_000
"""Rows, past which usage is dropped while the store cannot be written."""


def today() -> int:
    return int(time.time() // 86400)


class _Batch:
    def __init__(self) -> None:
        self.id = token_hex(8)
        self.usage: defaultdict[UsageKey, list[int]] = defaultdict(lambda: [0] * len(COUNTS))
        self.spent: Counter[Spender] = Counter()


class Ledger(Service):
    def __init__(self, store: StateStore, keyring: Keyring, settings: SettingsRef):
        self._store = store
        self._keyring = keyring
        self._settings = settings
        self._batch = _Batch()
        self._saving: _Batch | None = None
        self._stored: Counter[Spender] = Counter()
        self._lock = asyncio.Lock()
        self._pruned = time.monotonic() - _PRUNE_EVERY
        self._read_due = 0.0
        self._retention = RetentionClock(self._newest_before)
        self._problems = Problems(logging.ERROR, "usage is not being saved: %s")
        keyring.on_new_limits = self.save  # a new quota needs what has been spent today

    @property
    def is_recording(self) -> bool:
        return self._settings.current.state.usage_max_age > 0

    def clients_with_quotas(self) -> Iterator[ClientSettings]:
        clients = (*self._settings.current.clients, *self._keyring.clients)
        return (each for each in clients if each.tokens_per_day or each.per_user.tokens_per_day)

    def spent_today(self, client: str, user: str = "") -> int:
        key = Spender(today(), client, user)
        saving = self._saving.spent[key] if self._saving else 0
        return self._stored[key] + saving + self._batch.spent[key]

    def all_spent(self) -> list[Mapping[Spender, int]]:
        """Copies, which add up to what has been spent. They may include earlier days."""
        unsaved = filter(None, (self._saving, self._batch))
        return [dict(self._stored), *(dict(batch.spent) for batch in unsaved)]

    @asynccontextmanager
    async def unsaved(self) -> AsyncIterator[list[tuple[UsageKey, Counts]]]:
        """Saves, and gives the usage that the store refused, which stays out of it meanwhile."""
        await self.save()
        if self._saving is None:
            yield []
            return
        async with self._lock:
            batches = filter(None, (self._saving, self._batch))
            yield [row for batch in batches for row in batch.usage.items()]

    def count_request(self, result: RequestResult) -> None:
        """A pipeline is one request, and its steps add only their tokens."""
        is_rejected = result.outcome is Outcome.REJECTED
        was_refused = is_rejected and not (result.prompt_tokens or result.answer_tokens)
        if result.is_inference and not was_refused and not result.context.step:
            self._row(result.context, result.model, result.backend)[0] += 1

    def charge(self, context: RequestContext, attempts: Sequence[AttemptResult]) -> None:
        for attempt in attempts:
            bill = attempt.bill
            if tokens := bill.prompt_tokens + bill.answer_tokens:
                counts = self._row(context, attempt.model, attempt.backend)
                counts[1] += bill.prompt_tokens
                counts[2] += bill.answer_tokens
                counts[3] += bill.estimated_tokens
                self._batch.spent[Spender(today(), context.client, "")] += tokens
                if context.user:
                    self._batch.spent[Spender(today(), context.client, context.user)] += tokens

    async def start(self) -> None:
        await self.save()  # which reads what has been spent today

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_EVERY * (4 if self._problems else 1))
            await self.save()

    async def stop(self) -> None:
        await self.save()

    def add_to_status(self, status: dict[str, Any]) -> None:
        if not self._keyring.problems:  # it would be the same one
            status["warnings"] += self._problems.values()

    async def save(self) -> None:
        await asyncio.shield(self._try_to_save())  # a write that is cut short might count twice

    async def _try_to_save(self) -> None:
        async with self._lock:
            try:
                await self._save()
                self._problems.ended()
            except StateError as error:
                self._problems.met(str(error))

    async def _save(self) -> None:
        quotas = {each.name for each in self.clients_with_quotas()}
        for _ in range(1 + bool(self._saving)):  # first the batch that failed, if one did
            if self._saving is None:
                self._saving, self._batch = self._batch, _Batch()
            batch = self._saving
            spent = dict(batch.spent)
            if not self.is_recording:
                spent = {key: tokens for key, tokens in spent.items() if key.client in quotas}
            if batch.usage or spent:
                await self._store.add_usage(batch.id, batch.usage, spent)
            self._stored.update(spent)
            self._saving = None
        if not quotas:
            self._stored, self._read_due = Counter(), 0
        elif (began := time.monotonic()) >= self._read_due:  # other replicas add to it too
            self._stored = await self._store.spent(today())
            self._read_due = began + (time.monotonic() - began) / _READING_SHARE
        if time.monotonic() - self._pruned > _PRUNE_EVERY:
            max_age = self._settings.current.state.usage_max_age
            now = await self._retention.now(max_age)
            first_hour = int((now - max_age) // 3600) if max_age else 0
            await self._store.prune_usage(first_hour, int(now // 86400))
            self._pruned = time.monotonic()

    def _row(self, context: RequestContext, model: str, backend: str) -> list[int]:
        """The counts to add to, which go nowhere while usage is not kept."""
        if not self.is_recording or len(self._batch.usage) >= _MOST_UNSAVED:
            return [0] * len(COUNTS)
        hour = int(time.time() // 3600)
        return self._batch.usage[UsageKey(hour, context.client, context.user, model, backend)]

    async def _newest_before(self, seconds: float) -> float | None:
        hour = await self._store.last_hour_used(int(seconds // 3600))
        return hour and hour * 3600
