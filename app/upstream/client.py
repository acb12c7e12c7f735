"""Connections to backends and services.

This uses aiohttp because httpx strands pool slots when a request is cancelled, and costs more
CPU. Nearly every default is changed: they suit scripts, not a streaming proxy.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from ssl import SSLContext
from time import monotonic
from types import TracebackType

import aiohttp
from yarl import URL

from app.runtime.tasks import was_held_up
from app.settings import BackendSettings
from app.settings.certificates import trusting
from app.upstream.errors import Silent, Unreachable, UpstreamError, explain_connect_failure
from app.upstream.responses import Response

_SLICE = 2**18
_LINGER = 1.0
_STALE_WITHIN = 1.0
"""A connection that breaks later than this was working on the request."""
_SECOND_TRY_SECONDS = 0.3
_SECOND_TRY = aiohttp.ClientTimeout(total=None, connect=_SECOND_TRY_SECONDS)
"""A connection also times out if Corral itself was held up, as by a laptop's sleep."""
_sockets_opened: ContextVar[list[object]] = ContextVar("sockets_opened")


class _HttpResponse(Response):
    def __init__(self, response: aiohttp.ClientResponse):
        self._response = response
        self.status = response.status
        self.headers = response.raw_headers
        self.content_type = response.headers.get("content-type", "").partition(";")[0].strip()
        self.read = response.content.readany

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None and not self._response.content.is_eof():
            # The final frame came, and the end of the body is just behind it. Once that arrives,
            # aiohttp takes the connection back for reuse and close() does nothing.
            asyncio.get_running_loop().call_later(_LINGER, self._response.close)
            return
        self._response.close()
        was_closed = isinstance(error, RuntimeError) and str(error) == "Connection closed."
        if was_closed or isinstance(error, aiohttp.ClientError | aiohttp.http.HttpProcessingError):
            raise UpstreamError("broke the connection in mid-answer") from error


class Client:
    def __init__(self) -> None:
        self._pooled = _session(keepalive_timeout=30)
        self._fresh = _session(force_close=True)

    async def request(
        self,
        backend: BackendSettings,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | AsyncIterator[bytes],
        connect_timeout: float,
        *,
        only_once: bool = False,
    ) -> Response:
        """Returns once the reply's headers have come, which for Ollama is at the first token.

        A request that meets a stale connection is sent again, so one that must be sent `only_once`
        gets a connection of its own.
        """
        url = _url(backend.url.url + target)
        headers = {**headers, **backend.all_headers}
        timeout = _timeout(connect_timeout)
        session = self._fresh if only_once else self._pooled
        while True:
            data = body
            if isinstance(body, bytes) and len(body) > _SLICE:
                data, headers["content-length"] = _in_slices(body), str(len(body))
            opened: list[object] = []
            _sockets_opened.set(opened)
            began = monotonic()
            try:
                return _HttpResponse(
                    await session.request(
                        method,
                        url,
                        headers=headers,
                        data=data or None,
                        timeout=timeout,
                        allow_redirects=False,
                        ssl=_trust(backend) if backend.ca else True,
                        server_hostname=backend.url.tls_name,
                    )
                )
            except aiohttp.ConnectionTimeoutError as error:
                if timeout is _SECOND_TRY and not was_held_up(began + _SECOND_TRY_SECONDS):
                    raise Silent("did not accept a connection in time") from error
                timeout = _SECOND_TRY
            except aiohttp.ClientConnectorError as error:
                raise explain_connect_failure(error) from error
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
                # A server in perfect health may close an idle connection just as it is reused.
                is_stale = not opened and monotonic() - began < _STALE_WITHIN
                if not (is_stale and isinstance(error, aiohttp.ClientConnectionError)):
                    raise UpstreamError("closed the connection without a valid answer") from error
                session = self._fresh

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


async def _in_slices(body: bytes) -> AsyncIterator[bytes]:
    """aiohttp would copy the whole of it, even from a file in memory."""
    for start in range(0, len(body), _SLICE):
        yield body[start : start + _SLICE]
        await asyncio.sleep(0)


def _trust(backend: BackendSettings) -> SSLContext:
    assert backend.ca
    try:
        return trusting(backend.ca)
    except ValueError as error:
        raise Unreachable(f"cannot be trusted, since {error}") from None


@lru_cache(maxsize=1024)
def _url(text: str) -> URL:
    return URL(text, encoded=True)  # otherwise the query is quoted anew, and may change


@lru_cache(maxsize=4)
def _timeout(connect: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=connect, ceil_threshold=1e9)


def _open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """This hook costs nothing when a connection is reused. Tracing adds a tenth to each request."""
    _sockets_opened.get().append(address)
    return socket.socket(*address[:3])


def _session(
    force_close: bool = False, keepalive_timeout: float | None = None
) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0,
        use_dns_cache=False,
        force_close=force_close,
        keepalive_timeout=keepalive_timeout,
        socket_factory=_open_socket,
    )
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )
