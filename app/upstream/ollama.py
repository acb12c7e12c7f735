"""The driver for Ollama: every request that Corral makes of an Ollama server."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from secrets import token_hex
from typing import Any

import msgspec

from app import __version__
from app.ollama import faults, routes
from app.ollama.changes import Change
from app.ollama.faults import Fault
from app.ollama.frames import NDJSON, FrameSplitter
from app.ollama.inventory import ModelInfo, read_listing, read_version
from app.ollama.replies import InvalidReply, ReportedError, Usage, error_text, read_line, usage_of
from app.ollama.requests import Request
from app.ollama.resume_prompts import Rendered
from app.ollama.wire import encode
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.upstream.client import Client, Response
from app.upstream.errors import ErrorReply, Silent, UpstreamError

INSTANCE = (b"x-corral-instance", token_hex(8).encode())
"""Sent with `/api/version`, so that a Corral listed as its own backend knows itself."""

_PROBE_HEADERS = {"user-agent": f"corral/{__version__}"}
_MAX_LISTING = 16 * 2**20
_MAX_LINE = 2**16
_HINTS = {
    401: "; give its credentials in its address or its `headers`",
    403: "; if it listens on loopback behind a tunnel, give it `headers: {Host: localhost}`",
    404: "; is this Ollama's port and path?",
}
_LISTING_TIMEOUTS = 5
"""A listing may take this many probe timeouts: it reads the disk, or waits for a load."""
_TEST_REQUEST = {
    "prompt": "1, 2, 3, 4, 5, 6, 7,",  # a model goes on counting, so the answers have one length
    "raw": True,
    "stream": False,
    "options": {"num_predict": 20, "temperature": 0},
}


class _Rendering(msgspec.Struct):
    info: Rendered = msgspec.field(name="_debug_info")


class OllamaDriver:
    """Any method may raise UpstreamError, or InvalidReply for what Ollama would never send."""

    def __init__(self, backend: Backend, client: Client, settings: SettingsRef):
        self._backend = backend
        self._client = client
        self._settings = settings
        self._last_tags = b""

    async def version(self) -> str:
        try:
            return read_version(await self._get("/api/version", timeouts=1))
        except InvalidReply:
            raise UpstreamError("does not answer as Ollama does; is this the right port?") from None

    async def installed_models(self) -> dict[str, ModelInfo] | None:
        """None if they have not changed since this driver last listed them."""
        if (body := await self._get("/api/tags")) == self._last_tags:
            return None
        listing, self._last_tags = read_listing(body), body
        return listing

    async def loaded_models(self) -> dict[str, ModelInfo]:
        return read_listing(await self._get("/api/ps"))

    def send(self, request: Request) -> Awaitable[Response]:
        return self._client.request(
            self._backend.settings,
            request.route.methods[0],
            request.target,
            request.headers,
            request.body,
            self._settings.current.timeouts.connect,
        )

    def classify(self, status: int, message: str) -> Fault:
        return faults.classify(status, message)

    async def render_prompt(self, request: Request) -> Rendered | None:
        """The prompt that the model would read. None from a server older than 0.11.5."""
        reply = await self._fetch(request, 2 * len(request.body) + _MAX_LISTING)
        try:
            return msgspec.json.decode(reply, type=_Rendering).info
        except (ValueError, RecursionError):
            return None

    async def token_limit(self, model: str) -> int | None:
        """The `num_predict` of the Modelfile, which applies when a request has none."""
        try:
            shown = await self._fetch(Request(routes.SHOW, encode({"model": model})), _MAX_LISTING)
            found = re.search(
                r"^num_predict +(\d+)", msgspec.json.decode(shown)["parameters"], re.M
            )
        except (ErrorReply, ValueError, RecursionError, LookupError, TypeError):
            return None
        return int(found[1]) or None if found else None

    async def time_test_request(self, model: str) -> Usage:
        request = Request(routes.GENERATE, encode({"model": model} | _TEST_REQUEST))
        try:
            return usage_of(await self._fetch(request, _MAX_LINE))
        except ReportedError as error:
            raise ErrorReply(500, str(error)) from None

    async def keep_loaded(self, model: str) -> None:
        body = encode({"model": model, "keep_alive": -1})
        try:
            await self._fetch(Request(routes.GENERATE, body), _MAX_LINE)
        except ErrorReply as error:
            if error.status != 400:
                raise
            await self._fetch(Request(routes.EMBED, body), _MAX_LINE)  # it only gives vectors

    async def change_models(self, change: Change) -> AsyncGenerator[dict[str, Any], None]:
        """Yields its progress lines. It ends without an error only if the change was made."""
        method = "DELETE" if change.path == "/api/delete" else "POST"
        headers = {"content-type": "application/json"}
        with await self._send_once(method, change.path, headers, change.body) as response:
            await _raise_for_status(response)
            if not change.reports_progress:
                return
            status = None
            async for line in _lines(response):
                status = line.get("status")
                yield line
        if status != "success":
            raise UpstreamError("stopped before it had finished")

    async def has_blob(self, path: str) -> bool:
        with await self._send_once("HEAD", path, {}, b"") as response:
            return response.status == 200

    async def upload_blob(self, path: str, body: AsyncIterator[bytes]) -> bool:
        """Returns whether the server lacked it."""
        # Ollama hangs up in mid-upload on a blob that it has, which looks like a failure.
        if await self.has_blob(path):
            return False
        try:
            with await self._send_once("POST", path, {}, body) as response:
                await _raise_for_status(response)
        except UpstreamError as error:
            if isinstance(error, ErrorReply) or not await self.has_blob(path):
                raise
        return True

    def _send_once(
        self, method: str, path: str, headers: dict[str, str], body: bytes | AsyncIterator[bytes]
    ) -> Awaitable[Response]:
        backend, connect = self._backend.settings, self._settings.current.timeouts.connect
        return self._client.request(backend, method, path, headers, body, connect, only_once=True)

    async def _fetch(self, request: Request, limit: int) -> bytes:
        with await self.send(request) as response:
            await _raise_for_status(response)
            return await response.read_up_to(limit)

    async def _get(self, path: str, timeouts: int = _LISTING_TIMEOUTS) -> bytes:
        backend, timeout = self._backend.settings, self._settings.current.health.timeout * timeouts
        try:
            async with asyncio.timeout(timeout):
                sending = self._client.request(backend, "GET", path, _PROBE_HEADERS, b"", timeout)
                with await sending as response:
                    body = await response.read_up_to(_MAX_LISTING)
        except TimeoutError:
            raise Silent(f"did not answer within {timeout:g}s") from None
        if INSTANCE in response.headers:
            raise UpstreamError("is this Corral itself; list the Ollama servers (port 11434)")
        if (status := response.status) != 200:
            raise UpstreamError(f"answered {path} with status {status}{_HINTS.get(status, '')}")
        return body


async def _raise_for_status(response: Response) -> None:
    if response.status >= 300:
        raise ErrorReply(response.status, error_text(await response.read_up_to(_MAX_LINE)))


async def _lines(response: Response) -> AsyncIterator[dict[str, Any]]:
    splitter = FrameSplitter(NDJSON)
    while True:
        chunk = await response.read()
        for frame in splitter.feed(chunk) if chunk else splitter.finish():
            if frame.strip():
                yield read_line(frame)
        if len(splitter.unfinished) > _MAX_LINE:
            raise UpstreamError("sent a line that does not end")
        if not chunk:
            return
