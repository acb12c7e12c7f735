"""The routes that a backend answers: turn the request into a call, and hand it to the chain."""

import asyncio
from collections.abc import Awaitable

from app.http import headers
from app.http.exchange import Exchange
from app.protocol.errors import ApiError
from app.protocol.requests import Request
from app.protocol.routes import Kind, Route
from app.relay.call import Call, Handler


class Inference:
    def __init__(self, chain: Handler):
        self._chain = chain

    def handle(self, exchange: Exchange, route: Route) -> Awaitable[None]:
        caller, given, trace = exchange.caller, exchange.headers, exchange.trace
        if route.kind in (Kind.GENERATE, Kind.EMBED):
            trace.accepted_as_inference()
        caller.require_known()
        forwarded = headers.forwarded(given, trace.context.id)
        if caller.client and caller.client.user_header:
            forwarded.pop(caller.client.user_header, None)
        call = Call(
            Request(route, b"", forwarded, exchange.query),
            trace,
            caller.sender,
            caller.priority(headers.asked_priority(given)),
            headers.asked_labels(given),
            headers.asked_backend(given),
            conversation=given.get("x-corral-conversation", ""),
            user=trace.context.user or given.get("x-openwebui-user-id", "")[:128],
            overflow=headers.asked_overflow(given),
            inbound=exchange,
        )
        if (timeout := headers.asked_timeout(given)) is not None:
            return self._run_within(timeout, call, exchange)
        return self._chain.run(call, exchange)

    async def _run_within(self, seconds: float, call: Call, exchange: Exchange) -> None:
        late = ApiError(504, f"no complete answer within {seconds:g}s (X-Corral-Timeout)")
        timer = asyncio.get_running_loop().call_later(seconds, exchange.work.interrupt, late)
        try:
            await self._chain.run(call, exchange)
        finally:
            timer.cancel()
