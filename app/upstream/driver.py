"""What every kind of backend must be able to do, and the requests that all drivers share."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from secrets import token_hex
from typing import Any, ClassVar

from app import __version__
from app.protocol import routes
from app.protocol.faults import Fault
from app.protocol.inventory import Listing, ModelInfo
from app.protocol.names import parse_name, usable_name
from app.protocol.overflow import Overflow
from app.protocol.replies import ReportedError, Usage, error_text, read_line, usage_of
from app.protocol.requests import Request
from app.protocol.resume_prompts import Rendered
from app.protocol.routes import Route
from app.protocol.servers import ServerInfo, ServerKind
from app.runtime.tasks import patient_timeout
from app.scheduling.state import Backend
from app.settings import BackendSettings, SettingsRef
from app.upstream.client import Client
from app.upstream.errors import ErrorReply, OtherKind, Silent, UpstreamError
from app.upstream.responses import Response

INSTANCE = (b"x-corral-instance", token_hex(8).encode())
"""Sent with listings, so that a Corral listed as its own backend knows itself."""
MAX_LISTING = 16 * 2**20
MAX_LINE = 2**16

_PROBE_HEADERS = {"user-agent": f"corral/{__version__}"}
_HINTS = {
    401: "; give its credentials in its address, or its --api-key as"
    " `headers: {Authorization: Bearer KEY}`",
    403: "; if it listens on loopback behind a tunnel, give it `headers: {Host: localhost}`",
    404: "; is this the server's port and path?",
    503: "; it may still be loading its model",
}
_LISTING_TIMEOUTS = 5
"""A listing may take this many probe timeouts: it reads the disk, or waits for a load."""
_TEST_REQUEST = {"prompt": "1, 2, 3, 4, 5, 6, 7,", "raw": True, "stream": False}
"""A model goes on counting, so the answers have one length."""


class Driver(ABC):
    """Any method may raise UpstreamError, or InvalidReply for what such a server never sends."""

    kind: ClassVar[ServerKind]

    def __init__(
        self,
        backend: Backend,
        client: Client,
        settings: SettingsRef,
        cannot_think: set[str],
    ):
        self._backend = backend
        self._client = client
        self._settings = settings
        self._cannot_think = cannot_think
        self._last_listed: object = None
        self.is_under_v1 = backend.server.is_under_v1

    @abstractmethod
    async def describe(self) -> ServerInfo:
        """The health probe. Raises OtherKind if some other server answers."""

    @abstractmethod
    async def installed_models(self) -> Listing | None:
        """None if they have not changed since this driver last listed them."""

    @abstractmethod
    async def loaded_models(self) -> Listing: ...

    @abstractmethod
    def send(self, request: Request) -> Awaitable[Response]:
        """The reply is in the request's dialect. Raises Unsupported if nothing could be sent."""

    @abstractmethod
    def classify(self, status: int, message: str) -> Fault: ...

    def ignored(self, request: Request) -> list[str]:
        """The fields that ask for something, and will have no effect on this server."""
        return []

    async def render_prompt(self, request: Request) -> Rendered | None:
        """The prompt that the model would read, if the server can say."""
        return None

    async def count_tokens(self, request: Request) -> int | None:
        """Of the prompt of a request for text, if the server can say without a slot."""
        return None

    async def would_cut(self, request: Request, context: int) -> Overflow | None:
        """None unless the server can say, without a slot, that the prompt is too long."""
        tokens = await self.count_tokens(request) or 0
        return Overflow(tokens, context) if tokens > context else None

    async def token_limit(self, model: str) -> int | None:
        """The one that applies when a request has none."""
        return None

    async def show(self, model: str) -> dict[str, Any]:
        try:
            return read_line(await self._ask(routes.SHOW, model, MAX_LISTING))
        except ReportedError as error:
            raise ErrorReply(500, str(error)) from None

    async def send_test_request(self, model: str, tokens: int) -> Usage:
        """With no `tokens` it asks for a vector. Its options do not reload the model."""
        loaded_at = self._backend.memory.options_of(parse_name(model).key).as_fields()
        loaded_at["options"] |= {"num_predict": tokens, "temperature": 0}
        route, fields = (
            (routes.GENERATE, _TEST_REQUEST) if tokens else (routes.EMBED, {"input": "1"})
        )
        try:
            return usage_of(await self._ask(route, model, MAX_LISTING, **fields, **loaded_at))
        except ReportedError as error:
            raise ErrorReply(500, str(error)) from None

    def _if_changed(self, source: object, read: Callable[[], Listing]) -> Listing | None:
        if (latest := (source, self._backend.settings)) == self._last_listed:
            return None
        listing, self._last_listed = self._renamed(read()), latest
        return listing

    def _renamed(self, listing: Listing) -> Listing:
        for own_name, name in self._backend.settings.rename.items():
            if info := listing.pop(parse_name(usable_name(own_name)).key, None):
                listing[parse_name(name).key] = info.renamed(name)
        return listing

    def _model_of(self, request: Request) -> ModelInfo | None:
        return self._backend.listed.get(parse_name(request.model).key) if request.model else None

    def _pass_on(self, request: Request) -> Awaitable[Response]:
        method, connect = request.route.methods[0], self._settings.current.timeouts.connect
        target, body = request.target, request.body()
        request.release()
        return self._client.request(self._place, method, target, request.headers, body, connect)

    @property
    def _place(self) -> BackendSettings:
        """People write the address that their OpenAI client had, which ends in `/v1`."""
        return self._backend.settings if self.is_under_v1 else self._backend.settings.without_v1

    async def _ask(self, route: Route, model: str, limit: int, **fields: object) -> bytes:
        request = Request.of(route, {"model": model} | fields, {})
        request.may_be_cut = True  # nobody reads its answer
        return await body_of(self.send(request), limit)

    async def _get(self, path: str, timeouts: int = _LISTING_TIMEOUTS) -> bytes:
        backend, timeout = self._place, self._settings.current.health.timeout * timeouts
        try:
            async with patient_timeout(timeout):
                sending = self._client.request(backend, "GET", path, _PROBE_HEADERS, b"", timeout)
                with await sending as response:
                    body = await response.read_up_to(MAX_LISTING)
        except TimeoutError:
            raise Silent(f"did not answer within {timeout:g}s") from None
        if INSTANCE in response.headers:
            raise UpstreamError("is this Corral itself; list the Ollama servers (port 11434)")
        if (status := response.status) != 200:
            problem = f"answered {path} with status {status}{_HINTS.get(status, '')}"
            raise OtherKind(problem, status) if status < 500 else UpstreamError(problem)
        return body


async def body_of(sending: Awaitable[Response], limit: int) -> bytes:
    with await sending as response:
        await raise_for_status(response)
        return await response.read_up_to(limit)


async def raise_for_status(response: Response) -> None:
    if response.status >= 300:
        raise ErrorReply(response.status, error_text(await response.read_up_to(MAX_LINE)))
