"""Names the person behind a request, for a client that speaks for many."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from app.protocol.errors import ApiError
from app.runtime.services import Service
from app.settings.schema import ClientSettings
from app.telemetry.problems import Problems

MOST_A_DAY = 10_000
OTHERS = "(others)"
WARNINGS_BY_CLIENT = "warnings_by_client"
"""Status takes this key out again, and shows each caller only those that it may see."""

_LONGEST = 200
_SIGNED, _UNSIGNED = "x-openwebui-user-jwt", "x-openwebui-user-id"
_CLAIMS = {_UNSIGNED: "sub", "x-openwebui-user-name": "name"}
"""For a `user_header`, the claim that says the same, so that people keep their names in usage."""
_CLOCK_SKEW = 60
_NO_SECRET = (
    "signs its users' names, but has no user_jwt_secret, so they get no turns or limits of their"
    " own; set it to Open WebUI's FORWARD_USER_INFO_HEADER_JWT_SECRET"
)
_NOT_SIGNED = (
    "has a user_jwt_secret, but sends its users' names unsigned, so they get no limits of their"
    " own; set FORWARD_USER_INFO_HEADER_JWT_SECRET in Open WebUI"
)


class Users(Service):
    def __init__(self) -> None:
        self._day = 0
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        self._problems = Problems()
        """By client, until it names a user."""

    def name(self, client: ClientSettings, headers: Mapping[str, str]) -> str:
        """Empty unless the client is set to name its users. Raises ApiError for a bad signature."""
        user, warning = "", ""
        if client.user_jwt_secret and _SIGNED in headers:
            user = _signed_name(client, headers[_SIGNED])
        elif client.user_jwt_secret:
            warning = _NOT_SIGNED if _UNSIGNED in headers or client.user_header in headers else ""
        else:
            user = headers.get(client.user_header or "", "")
            warning = _NO_SECRET if _SIGNED in headers and not user else ""
        if warning:
            self._problems.met(f"client {client.name} {warning}", client.name)
        user = user.strip()[:_LONGEST]
        if user:
            self._problems.ended(client.name)
        return user and self._bounded(client.name, user)

    def add_to_status(self, status: dict[str, Any]) -> None:
        status[WARNINGS_BY_CLIENT] = self._problems

    def _bounded(self, client: str, user: str) -> str:
        """A client can make names up, so past a bound new ones share one account."""
        if (day := int(time.time() // 86400)) != self._day:
            self._day = day
            self._names.clear()
        if len(names := self._names[client]) < MOST_A_DAY:
            names.add(user)
        return user if user in names else OTHERS


def _signed_name(client: ClientSettings, token: str) -> str:
    import jwt  # few need it, and it would slow every start

    try:
        claims = jwt.decode(token, client.user_jwt_secret or "", ["HS256"], leeway=_CLOCK_SKEW)
    except jwt.PyJWTError as error:
        advice = "check the client's user_jwt_secret, and both machines' clocks"
        problem = f"X-OpenWebUI-User-Jwt is not valid ({type(error).__name__}); {advice}"
        raise ApiError(401, problem) from None
    name = claims.get(_CLAIMS.get(client.user_header or "", "email")) or claims.get("sub")
    if not name:
        raise ApiError(401, "X-OpenWebUI-User-Jwt has neither an email nor a sub")
    return str(name).encode(errors="replace").decode()  # no store takes a lone surrogate
