"""Applies the Host and Origin checks, and answers preflights."""

from app.access.browsers import is_allowed_host, is_allowed_origin
from app.http.exchange import Exchange
from app.protocol.errors import ApiError

_EXPOSED = (
    b"X-Request-Id,X-Corral-Backend,X-Corral-Degraded,X-Corral-Error,Server-Timing,Retry-After"
)


def check_host_and_origin(exchange: Exchange) -> None:
    settings, host = exchange.settings, exchange.headers.get("host", "")
    if settings.listen.is_loopback and not is_allowed_host(host, settings):
        raise ApiError(403, f"the Host {host[:200]!r} is not allowed; add it to allowed_hosts")
    if origin := exchange.headers.get("origin"):
        if not is_allowed_origin(origin, host, settings):
            message = f"the Origin {origin[:200]!r} is not allowed; add it to allowed_origins"
            raise ApiError(403, message)
        exchange.extra_headers += [
            (b"access-control-allow-origin", origin.encode()),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"Origin"),
        ]


async def answer_preflight(exchange: Exchange) -> None:
    # Ollama has a fixed list, which would shut out x-api-key and Corral's own headers.
    asked = exchange.headers.get("access-control-request-headers", "Authorization,Content-Type")
    headers = [
        (b"access-control-allow-headers", asked.encode()),
        (b"access-control-allow-methods", b"GET,POST,PUT,PATCH,DELETE,HEAD,OPTIONS"),
        (b"access-control-max-age", b"43200"),
        (b"vary", b"Access-Control-Request-Headers"),
    ]
    await exchange.reply(204, headers, b"")
