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

    is_exclusive = False
    """Two processes must not both run it, so the old one stops at a restart."""

    async def start(self) -> None:
        """Ends before the next service starts, and before the first request."""

    async def run(self) -> None:
        """Goes on until it is cancelled. If it raises, that is logged and it runs again."""

    async def stop(self) -> None:
        """Follows the last request, and the end of `run`."""

    def add_to_status(self, status: dict[str, Any]) -> None:
        """Adds its own keys or warnings."""


@asynccontextmanager
async def running(services: Iterable[Service]) -> AsyncIterator[list[asyncio.Task[None]]]:
    """They start in order, and stop in reverse. Gives the tasks of the exclusive ones."""
    exclusive: list[asyncio.Task[None]] = []
    async with AsyncExitStack() as stack:
        for service in services:
            stack.push_async_callback(service.stop)
            await service.start()
            task = asyncio.create_task(_supervise(service))
            stack.push_async_callback(cancel_all, [task])
            exclusive += [task] * service.is_exclusive
        yield exclusive


async def _supervise(service: Service) -> None:
    while True:
        try:
            return await service.run()
        except Exception:
            message = "a background loop hit a bug in Corral, and starts again"
            logging.getLogger("corral").exception(message)
        await asyncio.sleep(_RESTART_AFTER)
