"""What asyncio leaves to its users."""

import asyncio
from collections.abc import Iterable
from typing import Any

_CLEAN_UP_WITHIN = 1.0


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Returns once they have ended. It insists, since a library may swallow a cancellation."""
    running = [*tasks]
    while running := [task for task in running if task.cancel()]:
        await asyncio.wait(running, timeout=_CLEAN_UP_WITHIN)
