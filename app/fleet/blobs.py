"""Uploads a blob to several backends at once, holding only a few chunks of it."""

import asyncio
from collections.abc import AsyncIterator

from app.errors import ApiError
from app.fleet.fanout import on_each
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.upstream.drivers import Drivers


class Blobs:
    """An upload does not say which model it is for, so every selected backend gets it."""

    def __init__(self, drivers: Drivers, scheduler: Scheduler, settings: SettingsRef):
        self._drivers = drivers
        self._scheduler = scheduler
        self._settings = settings

    async def exists(self, path: str, targets: list[Backend]) -> bool:
        return all(
            await on_each(self._scheduler, targets, lambda b: self._drivers.of(b).has_blob(path))
        )

    async def upload(self, path: str, targets: list[Backend], body: AsyncIterator[bytes]) -> bool:
        """Returns whether any target lacked it."""
        pipes = {backend: _Pipe() for backend in targets}

        async def upload_to(backend: Backend) -> bool:
            try:
                return await self._drivers.of(backend).upload_blob(path, pipes[backend].chunks())
            finally:
                pipes[backend].close()

        uploads = asyncio.ensure_future(on_each(self._scheduler, targets, upload_to))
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
