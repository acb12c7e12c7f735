"""What asyncio leaves to its users."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

_CLEAN_UP_WITHIN = 1.0
_TIMERS_FIRE_WITHIN = 0.2


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Returns once they have ended. It insists, since a library may swallow a cancellation."""
    running = [*tasks]
    while running := [task for task in running if task.cancel()]:
        await asyncio.wait(running, timeout=_CLEAN_UP_WITHIN)


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Its first failure cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def was_held_up(due: float) -> bool:
    """Whether a timer has fired so late that its timeout says nothing about the other side."""
    return monotonic() > due + _TIMERS_FIRE_WITHIN
