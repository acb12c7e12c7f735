"""The routes that a backend answers: read the request, check the caller, hand it to the relay."""

import asyncio
from contextlib import nullcontext

from app.access.limits import Limits
from app.api import headers
from app.api.exchange import Exchange
from app.ollama.errors import ApiError
from app.ollama.requests import read_request
from app.ollama.routes import Kind, Route
from app.relay.buffers import Buffers
from app.relay.call import Call, Handler


class Inference:
    def __init__(self, handler: Handler, buffers: Buffers, limits: Limits):
        self._handler = handler
        self._buffers = buffers
        self._limits = limits

    async def handle(self, exchange: Exchange, route: Route) -> None:
        caller = exchange.caller
        exchange.record.is_inference = route.kind in (Kind.GENERATE, Kind.EMBED)
        caller.require_known()
        limited = None if route.kind is Kind.SHOW else caller.client
        timer = _start_deadline(exchange)
        try:
            async with self._limits.admit(limited) if limited else nullcontext():
                with self._buffers.claim() as claim:
                    call = _read_call(exchange, route, await exchange.read_body(claim))
                    await self._handler.run(call, exchange)
        finally:
            if timer:
                timer.cancel()


def _read_call(exchange: Exchange, route: Route, body: bytes) -> Call:
    caller, given = exchange.caller, exchange.headers
    request = read_request(
        route,
        exchange.path,
        exchange.query,
        headers.forwarded(given, exchange.record.id),
        body,
        exchange.settings.limits.max_body,
    )
    if route.kind is not Kind.SHOW and not request.unloads:
        caller.require_client()
    if request.name:
        caller.require_model(request.name.key)
    return Call(
        request,
        exchange.record,
        client=caller.name or caller.address,
        priority=caller.priority(headers.asked_priority(given)),
        labels=headers.asked_labels(given),
        backend=headers.asked_backend(given),
    )


def _start_deadline(exchange: Exchange) -> asyncio.TimerHandle | None:
    if (timeout := headers.asked_timeout(exchange.headers)) is None:
        return None
    late = ApiError(504, f"no complete answer within {timeout:g}s (X-Corral-Timeout)")
    return asyncio.get_running_loop().call_later(timeout, exchange.work.interrupt, late)
