"""The links that settle what a prompt gets if it fits on no backend."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from time import monotonic
from typing import Literal

from app.features.contexts.counting import NO_ANSWER, PATIENCE
from app.fleet.catalog import Catalog
from app.protocol.overflow import Overflow
from app.relay.call import Call, Link, Sink
from app.scheduling.estimates import forecast
from app.settings import SettingsRef
from app.upstream.drivers import Drivers


class OverflowPolicy(Link):
    """The request's own word wins, then its header, its alias and the settings."""

    def __init__(self, catalog: Catalog, settings: SettingsRef):
        self._catalog = catalog
        self._settings = settings

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        if (truncates := call.request.truncates) is not None:
            refusal: Literal["pass", "refuse"] = (
                "pass" if call.request.route.is_native else "refuse"
            )
            call.overflow = "warn" if truncates else refusal
        elif call.overflow is None:
            alias = self._catalog.alias_for(call.request)
            call.overflow = (alias and alias.overflow) or self._settings.current.context.overflow
        return self.next.run(call, sink)


class EarlyRefusal(Link):
    """Asks before the queue, since after a heartbeat a refusal can no longer be a 400."""

    def __init__(self, catalog: Catalog, drivers: Drivers, settings: SettingsRef):
        self._catalog = catalog
        self._drivers = drivers
        self._settings = settings

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        may_beat = self._settings.current.timeouts.heartbeat and call.request.streams
        if may_beat and call.overflow == "refuse" and call.request.route.answers_in_tokens:
            return self._ask_first(call, sink)
        return self.next.run(call, sink)

    async def _ask_first(self, call: Call, sink: Sink) -> None:
        if overflow := await self._overflow(call):
            raise overflow.refusal()
        await self.next.run(call, sink)

    async def _overflow(self, call: Call) -> Overflow | None:
        """Only if it is probably too long, and a server with the largest context can say so now."""
        request, now = call.request, monotonic()
        model, wanted = (await self._catalog.plan(request, call.labels, call.backend)).targets[0]
        backends = self._catalog.pool.holding(wanted, is_available=True)
        asleep = self._catalog.waker.wakeable(wanted)
        runners = [each.runners[wanted.model or ""] for each in (*backends, *asleep)]
        contexts = {each: each.context_for(wanted.options, now) or 0 for each in runners}
        if not runners or not all(contexts.values()):
            return None
        largest = max(contexts.values())
        guess = forecast.prompt_tokens(runners[0], request.prompt.size)
        for runner in (each for each in runners if contexts[each] == largest < guess):
            if runner.backend in backends and runner.is_loaded_for(wanted.options):
                with suppress(*NO_ANSWER):
                    async with asyncio.timeout(PATIENCE):
                        driver = self._drivers.of(runner.backend)
                        found = await driver.would_cut(request.for_model(model), largest)
                        return found and Overflow(found.tokens or guess, largest)
        return None
