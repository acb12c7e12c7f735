"""Things other than slots that replicas must count together: clients' requests, and turns."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from hashlib import sha256

from app.access.limits import Limiter, LimitReached, Subject, too_many_a_minute, too_many_at_once
from app.cluster.messages import Claim, ReplicaState
from app.cluster.sync import GRANTED, TAKEN, ClusterSync
from app.features.conversations.store import ConversationKey, StoreError


class DistributedLimiter(Limiter):
    def __init__(self, sync: ClusterSync):
        super().__init__()
        self._sync = sync
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, float] = {}
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def admit(self, subject: Subject) -> AsyncIterator[None]:
        limits = subject.limits
        if not limits.max_concurrent and not limits.requests_per_minute:
            yield
            return
        key = f"user:{subject[:2]!a}" if subject.user else f"client:{subject.client}"
        claim = Claim(key, limits.max_concurrent, per_minute=limits.requests_per_minute)
        # A reply reaches its client a moment before the store hears that the request has ended.
        for pause in (0, 0.02, 0.1):
            await asyncio.sleep(pause)
            async with self._claimed(claim) as verdict:
                if verdict == TAKEN:
                    continue
                if verdict is not None and verdict != GRANTED:
                    raise too_many_a_minute(subject, verdict)
                try:
                    async with super().admit(subject):  # all that is left while the store is out
                        yield
                except LimitReached:
                    if verdict == GRANTED and limits.requests_per_minute:
                        self._sync.refund(key)
                    raise
                return
        raise too_many_at_once(subject)

    def hold_turn(self, conversation: ConversationKey) -> AbstractAsyncContextManager[None]:
        # Spelled as it always has been, so that replicas of different releases exclude each other.
        name = f"Key(owner={conversation.owner!r}, id={conversation.id!r})"
        return self.hold("turn:" + sha256(name.encode()).hexdigest()[:32])

    @asynccontextmanager
    async def hold(self, key: str) -> AsyncIterator[None]:
        """Waits until no other replica holds it."""
        since = self._waiting[key] = round(self._sync.now(), 3)
        try:
            while True:
                async with self._claimed(Claim(key, 1, since)) as verdict:
                    if verdict is None:
                        raise StoreError("the cluster's store is down")
                    if verdict == GRANTED:
                        self._waiting.pop(key, None)
                        yield
                        return
                while self._is_blocked(key, since):
                    await self._changed.wait()
        finally:
            self._waiting.pop(key, None)
            self._sync.notify()

    def describe(self, state: ReplicaState) -> None:
        state.held |= self._held
        state.waiting = dict(self._waiting)

    def react(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _is_blocked(self, key: str, since: float) -> bool:
        others = self._sync.others.values()
        return any(key in other.held or other.waiting.get(key, since) < since for other in others)

    @asynccontextmanager
    async def _claimed(self, claim: Claim) -> AsyncIterator[int | None]:
        verdict: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()

        def take(decision: int | None) -> None:
            if verdict.cancelled():
                self._sync.notify()  # its next update will not count this claim
                return
            self._held[claim.key] += decision in (GRANTED, None)
            verdict.set_result(decision)

        self._sync.claim(claim, take)
        try:
            yield await verdict
        finally:
            if not verdict.cancelled() and verdict.result() in (GRANTED, None):
                self._held[claim.key] -= 1
                self._sync.notify()
            if not self._held[claim.key]:
                del self._held[claim.key]
