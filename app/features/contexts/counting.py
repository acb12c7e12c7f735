"""The link that counts a prompt's tokens: exactly if a server can, and else by a learned ratio."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from app.fleet.catalog import Catalog
from app.protocol import routes
from app.protocol.errors import ApiError
from app.protocol.replies import InvalidReply, ReportedError
from app.protocol.resume_prompts import NotResumable
from app.protocol.wire import encode
from app.relay.call import JSON, Call, Link, Sink
from app.scheduling.estimates import forecast
from app.upstream.drivers import Drivers
from app.upstream.errors import UpstreamError

PATIENCE = 5.0
NO_ANSWER = (
    *(ApiError, InvalidReply, LookupError, NotResumable),
    *(ReportedError, TimeoutError, UpstreamError),
)
"""The ways in which a server may fail to say. None of them need fail the request."""


class TokenCounts(Link):
    def __init__(self, catalog: Catalog, drivers: Drivers):
        self._catalog = catalog
        self._drivers = drivers

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        is_counting = call.request.route in routes.COUNTING
        return self._answer(call, sink) if is_counting else self.next.run(call, sink)

    async def _answer(self, call: Call, sink: Sink) -> None:
        await sink.reply(200, [JSON], encode({"input_tokens": await self._count(call)}))

    async def _count(self, call: Call) -> int:
        request, pool = call.request, self._catalog.pool
        plan = await self._catalog.plan(request, call.labels, call.backend)
        for model, wanted in plan.targets:
            backends = pool.holding(wanted, is_available=True)
            for backend in (each for each in backends if not each.is_paused):  # it loads the model
                with suppress(*NO_ANSWER):
                    async with asyncio.timeout(PATIENCE):
                        driver = self._drivers.of(backend)
                        if tokens := await driver.count_tokens(request.for_model(model)):
                            return tokens
            is_in_the_cloud = wanted.model is None
            if backends or self._catalog.only_asleep(wanted) or is_in_the_cloud:
                runner = backends[0].runners.get(wanted.model or "") if backends else None
                return max(forecast.prompt_tokens(runner, request.prompt.size), 1)
        raise self._catalog.explain(request, plan)
