"""The two ways to the fleet: through a running Corral, or through a relay in this process."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, Protocol

from app.protocol.errors import ApiError
from app.protocol.replies import InvalidReply, error_text, read_line
from app.protocol.requests import Request, read_request
from app.protocol.routes import Route
from app.relay.call import Call, Collector, Handler
from app.settings import BackendSettings
from app.settings.addresses import Address
from app.telemetry.results import RequestContext
from app.telemetry.trace import Trace
from app.upstream.client import Client
from app.upstream.errors import UpstreamError

_MAX_REPLY = 64 * 2**20
_CONNECT_TIMEOUT = 10


class FleetResponse(NamedTuple):
    body: bytes
    backend: str
    degradations: Sequence[str]
    """As in X-Corral-Degraded."""


class Fleet(Protocol):
    """Any method may raise ApiError. Status 503 means that the fleet as a whole is out."""

    async def request(self, route: Route, body: bytes) -> FleetResponse: ...

    async def models(self) -> list[str]: ...

    async def in_flight(self) -> int: ...


class RunningCorral:
    def __init__(
        self, client: Client, address: Address, headers: Mapping[str, str], ca: Path | None
    ):
        self._client = client
        self._corral = BackendSettings(url=address, ca=ca)
        self._headers = {**headers, "x-corral-priority": "low"}

    async def request(self, route: Route, body: bytes) -> FleetResponse:
        return await self._request("POST", route.path, body)

    async def models(self) -> list[str]:
        return [model["name"] for model in (await self._get("/api/tags"))["models"]]

    async def in_flight(self) -> int:
        backends = (await self._get("/corral/status"))["backends"]
        return sum(backend["in_flight"] for backend in backends)

    async def _get(self, path: str) -> dict[str, Any]:
        try:
            return read_line((await self._request("GET", path, b"")).body)
        except InvalidReply:
            raise ApiError(404, f"{self._corral.url.url} is not a Corral") from None

    async def _request(self, method: str, path: str, body: bytes) -> FleetResponse:
        asking = self._client.request(
            self._corral, method, path, self._headers, body, _CONNECT_TIMEOUT
        )
        try:
            with await asking as response:
                reply = await response.read_up_to(_MAX_REPLY)
        except UpstreamError as error:
            if "certificate" in str(error):
                untrusted = f"the certificate of {self._corral.url.url} is not trusted"
                raise ApiError(403, f"{untrusted}; set CORRAL_CA to its file") from None
            advice = "start it with `corral serve`, or name Ollama servers with --backend"
            raise ApiError(503, f"no Corral answers at {self._corral.url.url}; {advice}") from None
        headers = {name.lower(): value for name, value in response.headers}
        if response.status == 200 and b"x-request-id" not in headers:
            advice = "if it is an Ollama, name it with --backend"
            raise ApiError(404, f"{self._corral.url.url} is not a Corral; {advice}")
        if response.status != 200:
            code = headers.get(b"x-corral-error", b"").decode()
            raise ApiError(response.status, error_text(reply), code=code)
        degraded = headers.get(b"x-corral-degraded", b"").decode().replace(",", " ").split()
        return FleetResponse(reply, headers.get(b"x-corral-backend", b"").decode(), degraded)


class LocalRelay:
    def __init__(self, relay: Handler, status: Callable[[], dict[str, Any]]):
        self._relay = relay
        self._status = status

    async def request(self, route: Route, body: bytes) -> FleetResponse:
        call = Call(read_request(Request(route, body)), Trace(RequestContext("", monotonic())))
        await self._relay.run(call, reply := Collector())
        if reply.status != 200:
            raise ApiError(reply.status, error_text(reply.body))
        return FleetResponse(reply.body, call.trace.backend, call.trace.degradations)

    async def models(self) -> list[str]:
        return sorted(
            {m["name"] for backend in self._status()["backends"] for m in backend["models"]}
        )

    async def in_flight(self) -> int:
        return sum(backend["in_flight"] for backend in self._status()["backends"])
