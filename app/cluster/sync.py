"""Keeps one replica in step with the others, and knows whether the store is there."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from secrets import token_hex
from time import monotonic
from typing import Any, Protocol

import msgspec

from app.cluster.connection import FAILURES, FORMAT, TIMEOUT, connect, describe, script
from app.cluster.messages import Claim, Finished, ReplicaState
from app.runtime.services import Service
from app.runtime.tasks import cancel_all
from app.telemetry.logs import log

GRANTED, TAKEN = 0, -1
HEARTBEAT = 0.5
LIFETIME = 10.0
"""What a silent replica holds is given up after this long."""

_decode_state = msgspec.json.Decoder(ReplicaState).decode
_decode_finished = msgspec.json.Decoder(list[Finished]).decode


class Participant(Protocol):
    def describe(self, state: ReplicaState) -> None:
        """Add what this replica holds and waits for."""

    def react(self) -> None:
        """The others' states have changed."""


class ClusterSync(Service):
    def __init__(self, url: str):
        self._redis = connect(url)
        self._script = script(self._redis, "sync.lua")
        database = self._redis.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"corral:news:{FORMAT}:{database}"  # channels ignore the database
        self._claims: list[tuple[Claim, Callable[[int | None], None]]] = []
        self._refunds: list[str] = []
        self._has_updates = asyncio.Event()
        self.replica = token_hex(6)
        self._participants: list[Participant] = []
        self._finished_listeners: list[Callable[[Finished], None]] = []
        self._finished: list[Finished] = []
        self.others: dict[str, ReplicaState] = {}
        self.draining: set[str] = set()
        self.drains: dict[str, bool] = {}
        """Changes to `draining` that the store has yet to hear of."""
        self.problem = ""
        self.clock_offset = 0.0
        self.clock_error = TIMEOUT

    def join(self, *participants: Participant) -> None:
        self._participants += participants

    def subscribe_to_finished(self, listener: Callable[[Finished], None]) -> None:
        self._finished_listeners.append(listener)

    def publish_finished(self, finished: Finished) -> None:
        self._finished.append(finished)

    def now(self) -> float:
        return monotonic() + self.clock_offset

    def held_elsewhere(self) -> Counter[str]:
        return sum((Counter(state.held) for state in self.others.values()), Counter())

    def notify(self) -> None:
        self._has_updates.set()

    def claim(self, claim: Claim, then: Callable[[int | None], None]) -> None:
        """`then` gets the verdict, or None if the store is out, before the next update is sent."""
        if self.problem:
            then(None)
        else:
            self._claims.append((claim, then))
            self.notify()

    def refund(self, key: str) -> None:
        """Takes a granted claim out of its rate, before any later claim is decided."""
        self._refunds.append(key)

    async def run(self) -> None:
        listening = asyncio.create_task(self._listen())
        try:
            while True:
                self._has_updates.clear()
                try:
                    await self._exchange()
                except Exception:  # every request would wait for ever on its claim
                    log.exception("sharing hit a bug in Corral")
                    self._fail("see the error above")
                if self.problem:
                    await asyncio.sleep(HEARTBEAT)
                    continue
                timer = asyncio.get_running_loop().call_later(HEARTBEAT, self.notify)
                await self._has_updates.wait()
                timer.cancel()
        finally:
            await cancel_all([listening])

    async def check(self) -> str:
        """Why a replica could not use the store, if it could not. It does all that one would."""
        try:
            async with asyncio.timeout(TIMEOUT), self._redis.pubsub() as channel:
                await channel.subscribe(self._channel)
                await channel.get_message(timeout=None)
        except FAILURES as error:
            return describe(error)
        await self._exchange()
        return self.problem

    async def stop(self) -> None:
        with suppress(*FAILURES):
            async with asyncio.timeout(TIMEOUT):
                await self._redis.hdel("corral:replicas", self.replica)
        await self._redis.aclose()

    def add_to_status(self, status: dict[str, Any]) -> None:
        status["cluster"] = {
            "state": "down" if self.problem else "up",
            "replicas": len(self.others) + 1,
        }
        if self.problem:
            status["warnings"].append("the cluster's store is down, so this replica counts alone")

    async def _exchange(self) -> None:
        state = ReplicaState(self.replica)
        for participant in self._participants:
            participant.describe(state)
        state.has_changed_drains = bool(self.drains)
        claims = list(self._claims)
        finished_requests, self._finished = self._finished, []
        refunds, self._refunds = self._refunds, []
        request = {
            "state": state,
            "claims": [claim for claim, _ in claims],
            "refunds": refunds,
            "drains": (drains := dict(self.drains)),
            "draining": self.draining,
            "lifetime": LIFETIME,
            "channel": self._channel,
        }
        began = monotonic()
        try:
            async with asyncio.timeout(TIMEOUT):
                arguments = [msgspec.json.encode(request), msgspec.json.encode(finished_requests)]
                now, verdicts, others, draining = await self._script(args=arguments)
            self.clock_error = monotonic() - began
            self.clock_offset = float(now) - monotonic()
            self._take_states([*map(_decode_state, others)], float(now))
            self.draining = {name.decode() for name in draining}
            self.drains = dict(self.drains.items() - drains.items())
            self._set_problem("")
        except (*FAILURES, ValueError) as error:
            self._fail(describe(error))
        else:
            del self._claims[: len(claims)]
            for (_, then), verdict in zip(claims, verdicts, strict=True):
                then(verdict)
        self._react()

    def _fail(self, problem: str) -> None:
        self._set_problem(problem)
        claims, self._claims, self.others = self._claims, [], {}
        for _, then in claims:
            then(None)

    def _take_states(self, states: list[ReplicaState], now: float) -> None:
        """The channel may have brought a later one while this was on its way."""
        # One that is later still dates from before the store's clock went back.
        known = {name: each for name, each in self.others.items() if each.at <= now + TIMEOUT}
        self.others = {
            state.replica: max(state, known.get(state.replica, state), key=lambda each: each.at)
            for state in states
        }

    async def _listen(self) -> None:
        while True:
            with suppress(*FAILURES, ValueError):
                async with self._redis.pubsub(ignore_subscribe_messages=True) as channel:
                    await channel.subscribe(self._channel)
                    heard = monotonic()
                    while monotonic() - heard < LIFETIME:  # its own heartbeats come back too
                        if message := await channel.get_message(timeout=TIMEOUT):
                            heard = monotonic()
                            self._take_message(message["data"])
            await asyncio.sleep(HEARTBEAT / 5)

    def _take_message(self, message: bytes) -> None:
        encoded, _, finished_requests = message.partition(b"\n")
        state = _decode_state(encoded)
        if state.replica == self.replica or self.problem:
            return
        if state.has_changed_drains:  # until it is read here, undoing it here would do nothing
            self.notify()
        for finished in _decode_finished(finished_requests):
            for listener in self._finished_listeners:
                listener(finished)
        if state.at >= self.others.get(state.replica, state).at:
            self.others[state.replica] = state
            self._react()

    def _react(self) -> None:
        for participant in self._participants:
            participant.react()

    def _set_problem(self, problem: str) -> None:
        if problem and not self.problem:
            log.warning("the cluster's store is down, so this replica counts alone: %s", problem)
        elif self.problem and not problem:
            log.info("the cluster's store is back")
        self.problem = problem
