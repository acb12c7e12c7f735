"""Uploads a blob to several backends at once, holding only a few chunks of it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from anyio import BrokenResourceError, ClosedResourceError, create_memory_object_stream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from app.fleet.fanout import raise_for_failures, results_on_each
from app.protocol.errors import ApiError
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.upstream.drivers import Drivers

_CHUNKS_HELD = 4

Pipe = tuple[MemoryObjectSendStream[bytes], MemoryObjectReceiveStream[bytes]]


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
        pipes = {each: create_memory_object_stream[bytes](_CHUNKS_HELD) for each in targets}

        async def upload_to(backend: Backend) -> bool:
            with pipes[backend][1] as chunks:
                return await self._drivers.ollama(backend).upload_blob(path, chunks)

        uploads = asyncio.create_task(results_on_each(self._scheduler, targets, upload_to))
        return Upload(pipes, uploads, self._settings.current.timeouts.stall)


class Upload:
    """One blob on its way to several backends, at the pace of the slowest."""

    def __init__(
        self,
        pipes: dict[Backend, Pipe],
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
        self.size += len(chunk)
        for backend, (sender, _) in self._pipes.items():
            try:
                async with asyncio.timeout(self._stall):
                    with suppress(BrokenResourceError, ClosedResourceError):  # `finish` says why
                        await sender.send(chunk)
            except TimeoutError:
                raise ApiError(502, f"failed on {backend.name}: it stopped reading") from None

    async def finish(self) -> dict[Backend, bool | ApiError]:
        for sender, _ in self._pipes.values():
            sender.close()
        return await self._uploads

    async def aclose(self) -> None:
        self._uploads.cancel()
        await asyncio.gather(self._uploads, return_exceptions=True)
        for sender, receiver in self._pipes.values():
            sender.close()
            receiver.close()
