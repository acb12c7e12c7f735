"""What asyncio leaves to its users."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

_CLEAN_UP_WITHIN = 1.0
_TIMERS_FIRE_WITHIN = 0.2
_STEPS = 4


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


@asynccontextmanager
async def patient_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but in steps, so that a pause of this process uses up only one."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def step(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _STEPS, step, left - 1)
        else:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds / _STEPS, step, _STEPS - 1)
        try:
            yield
        finally:
            timer.cancel()
