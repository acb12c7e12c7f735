"""The ASGI app. Every request is checked, dispatched and reported here, once."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from time import monotonic
from urllib.parse import quote

from starlette.types import ASGIApp, Receive, Scope, Send

from app.access.keys import Keyring
from app.access.users import Users
from app.http.cors import answer_preflight, check_host_and_origin
from app.http.descriptors import most_requests
from app.http.exchange import TEXT, Exchange
from app.protocol.codecs.anthropic import AnthropicCodec
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.routes import Kind, Route, find_route
from app.relay.call import ClientGone
from app.runtime.services import Service
from app.settings import SettingsRef
from app.settings.fields import OWN_PATHS
from app.telemetry.logs import log
from app.telemetry.reporter import Reporter
from app.telemetry.trace import Charge

RouteHandler = Callable[[Exchange, Route], Awaitable[None]]

_LAME_DUCK = 2.0
"""A replica behind a balancer takes work for this long after `/readyz` fails, since the balancer
needs a check to notice, and cannot send a large body again."""
_REUSED_WITHIN = 6.0
"""Closing an idle connection races with its next request. Most clients have dropped it by then."""


class ProxyApp(Service):
    """Plain ASGI, since Starlette's middleware hides both hang-ups and cut streams."""

    def __init__(
        self,
        settings: SettingsRef,
        handlers: Mapping[Kind, RouteHandler],
        admin: ASGIApp,
        reporter: Reporter,
        keyring: Keyring,
        users: Users,
        charge: Charge,
    ):
        self._settings = settings
        self._handlers = handlers
        self._admin = admin
        self._reporter = reporter
        self._keyring = keyring
        self._users = users
        self._charge = charge
        self._exchanges: set[Exchange] = set()
        self._most_requests = most_requests()
        self.is_stopping = False
        self.is_replaced = self._is_refusing = False
        self._last_reply_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(
            scope, receive, send, self._settings.current, self._keyring, self._users, self._charge
        )
        self._exchanges.add(exchange)
        if self.is_replaced:
            exchange.extra_headers.append((b"connection", b"close"))
        try:
            with exchange.work:
                await self._dispatch(exchange)
        except ApiError as error:
            await exchange.fail(error)
        except ClientGone:
            await exchange.drop()
        except Exception:
            log.exception("request %s hit a bug in Corral", exchange.trace.context.id)
            await exchange.fail(ApiError(500, "Corral failed; its log has the details"))
        finally:
            self._exchanges.discard(exchange)
            self._last_reply_at = monotonic()
            self._reporter.report(exchange.close())

    async def run(self) -> None:
        """Ends slow uploads. One loop for all is far cheaper than a timer for each."""
        while True:
            await asyncio.sleep(0.5)
            now = monotonic()
            for exchange in self._exchanges:
                exchange.end_if_upload_is_slow(now)

    async def until_unused(self, has_connections: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(0.1)
            may_be_reused = has_connections() and monotonic() < self._last_reply_at + _REUSED_WITHIN
            if not (self._exchanges or may_be_reused):
                return

    async def finish(self, force_stop: asyncio.Event) -> None:
        """Refuses new work, and waits for accepted work until a timeout or `force_stop`."""
        self.is_stopping, settings = True, self._settings.current
        timer = asyncio.get_running_loop().call_later(settings.timeouts.shutdown, force_stop.set)
        if settings.cluster.url and settings.trusted_proxies and not self.is_replaced:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAME_DUCK):
                    await force_stop.wait()
        self._is_refusing, accepted = True, set(self._exchanges)
        while accepted & self._exchanges and not force_stop.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        timer.cancel()
        for exchange in self._exchanges:
            exchange.work.interrupt(ApiError(503, "Corral stopped before the answer was complete"))

    def _dispatch(self, exchange: Exchange) -> Awaitable[None]:
        route = find_route(exchange.path, exchange.settings.extra_routes)
        if route:
            exchange.codec = route.codec
        check_host_and_origin(exchange)
        if exchange.refusal:
            raise exchange.refusal
        if exchange.method == "OPTIONS":
            return answer_preflight(exchange)
        if route is None and exchange.path.startswith(OWN_PATHS):
            exchange.scope["state"] |= {"caller": exchange.caller, "is_stopping": self.is_stopping}
            return self._admin(exchange.scope, exchange.receive, exchange.send)
        if route is None:
            return _redirect_or_refuse(exchange)
        if exchange.method not in route.methods:
            allow = (b"allow", ", ".join(route.methods).encode())
            return exchange.reply(405, [TEXT, allow], b"405 method not allowed")
        if self._is_refusing:
            exchange.extra_headers.append((b"connection", b"close"))
            raise ApiError(503, "Corral is stopping; try again shortly")
        if len(self._exchanges) > self._most_requests:
            exchange.extra_headers.append((b"connection", b"close"))
            message = "Corral has too many connections for its limit on open files; try again"
            raise ApiError(503, message, code=ErrorCode.QUEUE_FULL)
        if route.kind is Kind.ACCOUNT:
            exchange.caller.require_known()
            raise ApiError(403, "this uses one machine's ollama.com account; do it on that machine")
        return self._handlers[route.kind](exchange, route)


def _no_such_route(exchange: Exchange, path: str) -> ApiError:
    exchange.codec = AnthropicCodec if path.startswith("/v1/messages/") else OpenAICodec
    advice = "if a backend has it, add it to extra_routes"
    if "batches" in path or path.startswith("/v1/files"):
        advice = "for a batch, use the command `corral batch`"
    return ApiError(404, f"Corral has no such route; {advice}")


async def _redirect_or_refuse(exchange: Exchange) -> None:
    tidy = "/" + exchange.path.strip("/")
    if find_route(tidy, exchange.settings.extra_routes) is None:
        if tidy.startswith("/v1/"):
            raise _no_such_route(exchange, tidy)
        if exchange.method == "POST":
            exchange.note_error("unknown route; if your Ollama has it, add it to extra_routes")
        elif "." not in tidy:  # browsers ask for icons and the like
            exchange.note_error("unknown route; check the address that the client was given")
        await exchange.reply(404, [TEXT], b"404 page not found")
        return
    location = quote(tidy, safe="/:") + (exchange.query and f"?{exchange.query}")
    status = 301 if exchange.method == "GET" else 307
    await exchange.reply(status, [(b"location", location.encode())], b"")
