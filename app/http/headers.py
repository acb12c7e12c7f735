"""Which request headers go on to a backend, and what Corral's own ones mean."""

from collections.abc import Mapping
from typing import Literal

from app.protocol.errors import ApiError
from app.scheduling.demand import Priority
from app.settings.units import parse_duration

_NOT_FORWARDED = (
    # These describe the client's connection.
    *("accept-encoding", "connection", "content-length", "expect", "host", "keep-alive"),
    *("http2-settings", "proxy-", "trailer", "transfer-encoding", "upgrade"),
    # These are for Corral. Ollama would judge the Origin against its own Host.
    *("authorization", "cookie", "forwarded", "origin", "x-api-key", "x-corral-", "x-forwarded-"),
    "x-openwebui-",  # who is asking is no business of a backend's
)


def forwarded(headers: Mapping[str, str], request_id: str) -> dict[str, str]:
    hop_by_hop = ["te", *headers.get("connection", "").lower().replace(",", " ").split()]
    kept = {
        name: value
        for name, value in headers.items()
        if not name.startswith(_NOT_FORWARDED) and name not in hop_by_hop
    }
    return kept | {"x-request-id": request_id}


def asked_priority(headers: Mapping[str, str]) -> Priority | None:
    if not (text := headers.get("x-corral-priority")):
        return None
    if text.upper() not in Priority.__members__:
        raise ApiError(400, "X-Corral-Priority must be high, normal or low")
    return Priority[text.upper()]


def asked_timeout(headers: Mapping[str, str]) -> float | None:
    if not (text := headers.get("x-corral-timeout")):
        return None
    try:
        return min(parse_duration(text), 1e8)
    except ValueError:
        raise ApiError(400, "X-Corral-Timeout must be a duration, such as 30s or 500ms") from None


def asked_overflow(headers: Mapping[str, str]) -> Literal["warn", "refuse"] | None:
    if (text := headers.get("x-corral-overflow", "").lower()) not in ("", "warn", "refuse"):
        raise ApiError(400, "X-Corral-Overflow must be warn or refuse")
    return "warn" if text == "warn" else "refuse" if text else None


def asked_labels(headers: Mapping[str, str]) -> frozenset[str]:
    return frozenset(headers.get("x-corral-labels", "").replace(",", " ").split())


def asked_backend(headers: Mapping[str, str]) -> str | None:
    return headers.get("x-corral-backend") or None
