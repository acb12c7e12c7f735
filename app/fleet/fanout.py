"""Runs one piece of work on several backends at once, and names those where it failed."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import monotonic
from typing import TypeVar

from app.protocol.errors import ApiError
from app.protocol.replies import InvalidReply, ReportedError
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.upstream.errors import ErrorReply, UpstreamError

T = TypeVar("T")


class LostContact(ApiError):
    """The backend did not refuse the work, but went away."""


async def on_each(
    scheduler: Scheduler, targets: Sequence[Backend], work: Callable[[Backend], Awaitable[T]]
) -> list[T]:
    return raise_for_failures(await results_on_each(scheduler, targets, work))


async def results_on_each(
    scheduler: Scheduler, targets: Sequence[Backend], work: Callable[[Backend], Awaitable[T]]
) -> dict[Backend, T | ApiError]:
    """One failure does not stop the others, so that running it again has less left to do."""
    async with asyncio.TaskGroup() as group:
        tasks = {each: group.create_task(_guarded(scheduler, each, work)) for each in targets}
    return {backend: task.result() for backend, task in tasks.items()}


def raise_for_failures(results: Mapping[Backend, T | ApiError]) -> list[T]:
    failures = {each.name: error for each, error in results.items() if isinstance(error, ApiError)}
    if not failures:
        return [result for result in results.values() if not isinstance(result, ApiError)]

    statuses = {error.status for error in failures.values()}
    succeeded = ", ".join(each.name for each in results if each.name not in failures)
    # If all refused alike, the request was at fault, and clients know Ollama's status for it.
    status = statuses.pop() if len(statuses) == 1 and not succeeded else 502
    summary = f"failed on {', '.join(failures)}" + (succeeded and f" (done on {succeeded})")
    causes = "; ".join(f"{name}: {error}" for name, error in failures.items())
    raise ApiError(status, summary, detail=causes)


async def _guarded(
    scheduler: Scheduler, backend: Backend, work: Callable[[Backend], Awaitable[T]]
) -> T | ApiError:
    """A download may be silent for long, so the only limit is that the backend stays alive."""
    task = asyncio.ensure_future(work(backend))
    try:
        with scheduler.lease_for_maintenance(backend, monotonic()):
            while not (await asyncio.wait([task], timeout=0.5))[0]:
                if scheduler.health.is_frozen(backend, monotonic()):
                    return LostContact(502, "stopped answering")
        return task.result()
    except ApiError as error:
        return error
    except ErrorReply as reply:
        status = reply.status if 400 <= reply.status <= 500 else 502
        return ApiError(status, reply.message or f"status {reply.status}")
    except UpstreamError as error:
        return LostContact(502, str(error))
    except (ReportedError, InvalidReply) as error:
        return ApiError(502, str(error) or "sent something that is not valid JSON")
    finally:
        task.cancel()
