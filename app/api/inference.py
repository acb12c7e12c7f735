"""The routes that a backend answers: read the request, check the caller, hand it on."""

import asyncio
from functools import partial

from app.access.limits import Limiter
from app.api import headers
from app.api.exchange import Exchange
from app.conversations.store import ConversationKey
from app.conversations.turns import Turns
from app.errors import ApiError
from app.ollama.requests import Request, read_request
from app.ollama.routes import Kind, Route
from app.relay.buffers import Buffers, Reservation
from app.relay.call import Call, Handler


class Inference:
    def __init__(self, handler: Handler, turns: Turns, buffers: Buffers, limits: Limiter):
        self._handler = handler
        self._turns = turns
        self._buffers = buffers
        self._limits = limits

    async def handle(self, exchange: Exchange, route: Route) -> None:
        caller = exchange.caller
        exchange.record.is_inference = route.kind in (Kind.GENERATE, Kind.EMBED)
        caller.require_known()
        timer = _start_deadline(exchange)
        try:
            if caller.client and route.kind is not Kind.SHOW:
                async with self._limits.admit(caller.client):
                    await self._answer(exchange, route)
            else:
                await self._answer(exchange, route)
        finally:
            if timer:
                timer.cancel()

    async def _answer(self, exchange: Exchange, route: Route) -> None:
        with self._buffers.reserve() as reservation:
            forwarded = headers.forwarded(exchange.headers, exchange.record.id)
            request = Request(
                route, await exchange.read_body(reservation), forwarded, exchange.query
            )
            conversation = exchange.headers.get("x-corral-conversation")
            if conversation and route.kind is Kind.GENERATE:
                key = ConversationKey(exchange.caller.name or "", conversation)
                await self._turns.run(
                    key, request, partial(_make_call, exchange, reservation), exchange
                )
            else:
                await self._handler.run(_make_call(exchange, reservation, request), exchange)


def _make_call(exchange: Exchange, reservation: Reservation, request: Request) -> Call:
    caller, given = exchange.caller, exchange.headers
    reservation.grow_to(len(request.body))  # a conversation has added its history
    read_request(request, exchange.path, exchange.settings.limits.max_body)
    if request.route.kind is not Kind.SHOW and not request.unloads:
        caller.require_client()
    if request.key:
        caller.require_model(request.key)
    return Call(
        request,
        exchange.record,
        caller.name or caller.address,
        caller.priority(headers.asked_priority(given)),
        headers.asked_labels(given),
        headers.asked_backend(given),
    )


def _start_deadline(exchange: Exchange) -> asyncio.TimerHandle | None:
    if (timeout := headers.asked_timeout(exchange.headers)) is None:
        return None
    late = ApiError(504, f"no complete answer within {timeout:g}s (X-Corral-Timeout)")
    return asyncio.get_running_loop().call_later(timeout, exchange.work.interrupt, late)
