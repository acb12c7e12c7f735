"""Small GET requests to one backend, on connections apart from the relay's."""

import ssl
import time
from functools import cache

import httpx

from app import __version__
from app.settings import BackendSettings
from app.upstream.errors import Silent, UpstreamError, explain_connect_failure

_MAX_REPLY = 16 * 2**20
_STATUS_HINTS = {
    401: "; give its credentials in its address or its `headers`",
    403: "; if it listens on loopback behind a tunnel, give it `headers: {Host: localhost}`",
    404: "; is this Ollama's port and path?",
}


class Prober:
    def __init__(self) -> None:
        # A bare transport keeps no cookies and ignores HTTP_PROXY.
        self._transport = httpx.AsyncHTTPTransport(verify=_tls(), trust_env=False)

    async def get(
        self, backend: BackendSettings, path: str, timeout: float
    ) -> tuple[bytes, httpx.Headers]:
        request = httpx.Request(
            "GET",
            backend.url.url + path,
            headers={"user-agent": f"corral/{__version__}"} | backend.all_headers,
            extensions={
                "timeout": httpx.Timeout(timeout).as_dict(),
                "sni_hostname": backend.url.tls_name,
            },
        )
        deadline = time.monotonic() + 2 * timeout
        try:
            response = await self._transport.handle_async_request(request)
            try:
                body = await _read(response, deadline)
            finally:
                await response.aclose()
        except httpx.TimeoutException:
            raise Silent(f"did not answer within {timeout:g}s") from None
        except (httpx.ConnectError, ssl.SSLError) as error:
            raise explain_connect_failure(error) from None
        except httpx.HTTPError:
            raise UpstreamError("closed the connection without a valid answer") from None
        if response.status_code != 200:
            raise Refused(path, response)
        return body, response.headers

    async def close(self) -> None:
        await self._transport.aclose()


class Refused(UpstreamError):
    def __init__(self, path: str, response: httpx.Response):
        status = response.status_code
        super().__init__(f"answered {path} with status {status}{_STATUS_HINTS.get(status, '')}")
        self.headers = response.headers


async def _read(response: httpx.Response, deadline: float) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        # httpx times each read, so on its own it would let a reply trickle for ever.
        if len(body) > _MAX_REPLY or time.monotonic() > deadline:
            raise UpstreamError("sent a reply that does not end")
    return bytes(body)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
