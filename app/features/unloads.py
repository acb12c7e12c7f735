"""The link of the chain that sends a request to unload to every backend that has the model."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace

from app.features.sync.keep_loaded import Stops
from app.fleet.catalog import Catalog
from app.protocol.errors import ApiError
from app.protocol.names import parse_name
from app.relay.call import Call, Collector, Link, Sink
from app.scheduling.state import Backend, Runner
from app.telemetry.trace import Trace

_TIMEOUT = 15.0


class Unloads(Link):
    def __init__(self, catalog: Catalog, stops: Stops):
        self._catalog = catalog
        self._stops = stops

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        request = call.request
        if not request.unloads:
            return self.next.run(call, sink)
        if call.inbound and (kept := self._kept(call)):
            if not call.inbound.caller.is_admin:
                keeping = f"{kept[0].backend.name} keeps '{request.model}' loaded"
                raise ApiError(403, f"{keeping}; only an admin can unload it")
            self._stops.add(kept)
        return self.next.run(call, sink) if call.backend else self._unload_everywhere(call, sink)

    def _kept(self, call: Call) -> list[Runner]:
        alias = self._catalog.alias_for(call.request)
        model = parse_name(alias.target).key if alias else call.request.key or ""
        return [
            each
            for each in self._catalog.pool.holders.get(model, ())
            if model in each.backend.settings.kept_keys
            and call.backend in (None, each.backend.name)
        ]

    async def _unload_everywhere(self, call: Call, sink: Sink) -> None:
        async def unload(backend: Backend) -> Collector | ApiError | None:
            pinned = replace(call, trace=Trace(call.trace.context), backend=backend.name)
            pinned.attempts, pinned.attempt_timeout = 1, _TIMEOUT
            try:
                await self.next.run(pinned, reply := Collector())
            except ApiError as error:  # no matter if it has died, and so has nothing loaded
                return error if backend.health.is_reachable else None
            return reply

        plan = await self._catalog.plan(call.request, call.labels, None)
        if self._catalog.knows(model := plan.targets[0].constraints.model):
            call.trace.model_resolved(model or "")
        holders = self._catalog.pool.holding(plan.targets[0].constraints, is_available=True)
        holders = [each for each in holders if each.server.is_ollama] or holders  # others refuse
        results = await asyncio.gather(*map(unload, holders))
        call.trace.routed(",".join(backend.name for backend in holders))
        for error in results:
            if isinstance(error, ApiError):
                raise error
        if not (replies := [each for each in results if isinstance(each, Collector)]):
            raise self._catalog.explain(call.request, plan)
        worst = min(replies, key=lambda each: (each.status == 404, each.status == 200))
        await sink.reply(worst.status, worst.headers, worst.body)
