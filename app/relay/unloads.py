"""The link of the chain that sends a request to unload to every backend that has the model."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace

from app.errors import ApiError
from app.fleet.catalog import Catalog
from app.relay.call import Call, Collector, Handler, Sink
from app.scheduling.state import Backend
from app.telemetry.trace import Trace

_TIMEOUT = 15.0


class Unloads:
    def __init__(self, inner: Handler, catalog: Catalog):
        self._inner = inner
        self._catalog = catalog

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        if call.request.unloads and call.backend is None:
            return self._unload_everywhere(call, sink)
        return self._inner.run(call, sink)

    async def _unload_everywhere(self, call: Call, sink: Sink) -> None:
        async def unload(backend: Backend) -> Collector | ApiError | None:
            pinned = replace(call, trace=Trace(call.trace.context), backend=backend.name)
            pinned.attempts, pinned.attempt_timeout = 1, _TIMEOUT
            try:
                await self._inner.run(pinned, reply := Collector())
            except ApiError as error:  # no matter if it has died, and so has nothing loaded
                return error if backend.health.is_reachable else None
            return reply

        plan = await self._catalog.plan(call.request, call.labels, None)
        if self._catalog.knows(model := plan.targets[0].constraints.model):
            call.trace.model_resolved(model or "")
        holders = self._catalog.holders(plan)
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
