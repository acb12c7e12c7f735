"""Work that goes on in the background, and the one way in which it is started and stopped."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from app.runtime.tasks import cancel_all

_RESTART_AFTER = 0.1


class Service:
    """A subclass overrides the methods that it needs."""

    async def start(self) -> None:
        """Ends before the next service starts, and before the first request."""

    async def run(self) -> None:
        """Goes on until it is cancelled. If it raises, that is logged and it runs again."""

    async def stop(self) -> None:
        """Follows the last request, and the end of `run`."""

    def add_to_status(self, status: dict[str, Any]) -> None:
        """Adds its own keys or warnings."""


@asynccontextmanager
async def running(services: Iterable[Service]) -> AsyncIterator[None]:
    """They start in order, and stop in reverse."""
    async with AsyncExitStack() as stack:
        for service in services:
            stack.push_async_callback(service.stop)
            await service.start()
            stack.push_async_callback(cancel_all, [asyncio.create_task(_supervise(service))])
        yield


async def _supervise(service: Service) -> None:
    while True:
        try:
            return await service.run()
        except Exception:
            message = "a background loop hit a bug in Corral, and starts again"
            logging.getLogger("corral").exception(message)
        await asyncio.sleep(_RESTART_AFTER)
