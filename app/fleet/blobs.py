"""Uploads a blob to several backends at once, holding only a few chunks of it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from app.errors import ApiError
from app.fleet.fanout import raise_for_failures, results_on_each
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
        return all(raise_for_failures(await self.who_has(path, targets)))

    async def who_has(self, path: str, targets: list[Backend]) -> dict[Backend, bool | ApiError]:
        return await results_on_each(
            self._scheduler, targets, lambda b: self._drivers.ollama(b).has_blob(path)
        )

    async def upload(self, path: str, targets: list[Backend], body: AsyncIterator[bytes]) -> bool:
        """Returns whether any target lacked it."""
        async with aclosing(self.begin_upload(path, targets)) as upload:
            async for chunk in body:
                await upload.feed(chunk)
            return any(raise_for_failures(await upload.finish()))

    def begin_upload(self, path: str, targets: list[Backend]) -> "Upload":
        pipes = {backend: _Pipe() for backend in targets}

        async def upload_to(backend: Backend) -> bool:
            try:
                return await self._drivers.ollama(backend).upload_blob(
                    path, pipes[backend].chunks()
                )
            finally:
                pipes[backend].close()

        uploads = asyncio.create_task(results_on_each(self._scheduler, targets, upload_to))
        return Upload(pipes, uploads, self._settings.current.timeouts.stall)


class Upload:
    """One blob on its way to several backends, at the pace of the slowest."""

    def __init__(
        self,
        pipes: "dict[Backend, _Pipe]",
        uploads: asyncio.Task[dict[Backend, bool | ApiError]],
        stall: float,
    ):
        self._pipes = pipes
        self._uploads = uploads
        self._stall = stall
        self.size = 0

    @property
    def has_ended(self) -> bool:
        return self._uploads.done()

    async def feed(self, chunk: bytes) -> None:
        if chunk:
            self.size += len(chunk)
            await self._put(chunk)

    async def finish(self) -> dict[Backend, bool | ApiError]:
        await self._put(b"")
        return await self._uploads

    async def aclose(self) -> None:
        self._uploads.cancel()
        await asyncio.gather(self._uploads, return_exceptions=True)

    async def _put(self, chunk: bytes) -> None:
        for backend, pipe in self._pipes.items():
            try:
                async with asyncio.timeout(self._stall):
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
