"""Adds up usage in memory, and saves it twice a second, so that no stream waits for a disk."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from secrets import token_hex

from app.access.keys import Keyring
from app.settings import SettingsRef
from app.settings.schema import ClientSettings
from app.state.store import COUNTS, Spender, StateError, StateStore, UsageKey
from app.telemetry.logs import log
from app.telemetry.results import Outcome, RequestResult

_SAVE_EVERY = 0.5
_PRUNE_EVERY = 3600.0
_MOST_UNSAVED = 100_000
"""Rows, past which usage is dropped while the store cannot be written."""


def today() -> int:
    return int(time.time() // 86400)


class _Batch:
    def __init__(self) -> None:
        self.id = token_hex(8)
        self.usage: defaultdict[UsageKey, list[int]] = defaultdict(lambda: [0] * len(COUNTS))
        self.spent: Counter[Spender] = Counter()


class Ledger:
    def __init__(self, store: StateStore, keyring: Keyring, settings: SettingsRef):
        self._store = store
        self._keyring = keyring
        self._settings = settings
        self._batch = _Batch()
        self._saving: _Batch | None = None
        self._stored: Counter[Spender] = Counter()
        self._lock = asyncio.Lock()
        self._pruned = time.monotonic() - _PRUNE_EVERY
        self.problem = ""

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

    def spenders_today(self, client: str) -> set[str]:
        day = today()
        keys = (*self._stored, *self._batch.spent)
        return {key.user for key in keys if key[:2] == (day, client) and key.user}

    def record(self, result: RequestResult) -> None:
        is_rejected = result.outcome is Outcome.REJECTED
        was_refused = is_rejected and not (result.prompt_tokens or result.answer_tokens)
        if was_refused or not result.is_inference:
            return
        hour, batch, context = int(time.time() // 3600), self._batch, result.context
        client, user, tokens = context.client, context.user, 0
        if is_recording := self.is_recording and len(batch.usage) < _MOST_UNSAVED:
            # A pipeline is one request, and its steps add only their tokens.
            counts = batch.usage[UsageKey(hour, client, user, result.model, result.backend)]
            counts[0] += not context.step
        for attempt in result.attempts:
            bill = attempt.bill
            tokens += bill.prompt_tokens + bill.answer_tokens
            if is_recording and (bill.prompt_tokens or bill.answer_tokens):
                counts = batch.usage[UsageKey(hour, client, user, attempt.model, attempt.backend)]
                counts[1] += bill.prompt_tokens
                counts[2] += bill.answer_tokens
                counts[3] += bill.estimated_tokens
        if tokens and client != "anonymous":
            batch.spent[Spender(hour // 24, client, "")] += tokens
            if user:
                batch.spent[Spender(hour // 24, client, user)] += tokens

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_EVERY * (4 if self.problem else 1))
            await asyncio.shield(self.save())  # a write that is cut short might or might not count

    async def save(self) -> None:
        async with self._lock:
            try:
                await self._save()
                self.problem = ""
            except StateError as error:
                if str(error) != self.problem:
                    log.error("usage is not being saved: %s", error)
                self.problem = str(error)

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
        # Other replicas add to it too.
        self._stored = await self._store.spent(today()) if quotas else Counter()
        if time.monotonic() - self._pruned > _PRUNE_EVERY:
            max_age = self._settings.current.state.usage_max_age
            first_hour = int((time.time() - max_age) // 3600) if max_age else 0
            await self._store.prune_usage(first_hour, today())
            self._pruned = time.monotonic()
