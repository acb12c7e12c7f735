"""Uploads a blob to several backends at once, holding only a few chunks of it."""

import asyncio
from collections.abc import AsyncIterator

from app.errors import ApiError
from app.fleet.changes import raise_for_status
from app.fleet.fanout import on_each
from app.scheduling.backend import Backend
from app.settings import SettingsRef
from app.upstream.client import Client, Response
from app.upstream.errors import UpstreamError


class Blobs:
    """An upload does not say which model it is for, so every selected backend gets it."""

    def __init__(self, client: Client, settings: SettingsRef):
        self._client = client
        self._settings = settings

    async def exists(self, path: str, targets: list[Backend]) -> bool:
        return all(await on_each(targets, lambda backend: self._has(backend, path)))

    async def upload(self, path: str, targets: list[Backend], body: AsyncIterator[bytes]) -> bool:
        """Returns whether any target lacked it."""
        pipes = {backend: _Pipe() for backend in targets}

        async def upload_to(backend: Backend) -> bool:
            try:
                # Ollama hangs up in mid-upload on a blob that it has, which looks like a failure.
                if await self._has(backend, path):
                    return False
                with await self._ask(backend, "POST", path, pipes[backend].chunks()) as response:
                    await raise_for_status(response)
            except UpstreamError:
                if not await self._has(backend, path):
                    raise
            finally:
                pipes[backend].close()
            return True

        uploads = asyncio.ensure_future(on_each(targets, upload_to))
        try:
            async for chunk in body:
                if chunk:
                    await self._feed(pipes, chunk)
            await self._feed(pipes, b"")
            return any(await uploads)
        finally:
            uploads.cancel()
            await asyncio.gather(uploads, return_exceptions=True)

    async def _feed(self, pipes: "dict[Backend, _Pipe]", chunk: bytes) -> None:
        for backend, pipe in pipes.items():
            try:
                async with asyncio.timeout(self._settings.current.timeouts.stall):
                    await pipe.put(chunk)
            except TimeoutError:
                raise ApiError(502, f"failed on {backend.name}: it stopped reading") from None

    async def _has(self, backend: Backend, path: str) -> bool:
        with await self._ask(backend, "HEAD", path, b"") as response:
            return response.status == 200

    async def _ask(
        self, backend: Backend, method: str, path: str, body: bytes | AsyncIterator[bytes]
    ) -> Response:
        timeout = self._settings.current.timeouts.connect
        return await self._client.request(
            backend.settings, method, path, {}, body, timeout, only_once=True
        )


class _Pipe:
    """Makes the writer wait for the reader, unless the reader has gone."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[bytes] = asyncio.Queue(maxsize=4)
        self._is_closed = False

    async def put(self, chunk: bytes) -> None:
        if not self._is_closed:
            await self._queue.put(chunk)

    async def chunks(self) -> AsyncIterator[bytes]:
        while chunk := await self._queue.get():
            yield chunk

    def close(self) -> None:
        self._is_closed = True
        while not self._queue.empty():
            self._queue.get_nowait()
