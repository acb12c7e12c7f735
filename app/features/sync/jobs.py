"""Syncs that go on after their caller has left. Status shows their progress and their results."""

import asyncio
from collections import deque
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any

from app.features.sync.copier import Copier
from app.features.sync.plan import Copy
from app.features.sync.syncer import Syncer, Wishes
from app.fleet.placement import why_skipped
from app.fleet.progress import Line
from app.protocol.errors import ApiError
from app.runtime.services import Service
from app.runtime.tasks import cancel_all

_RESULTS_KEPT, _MOST_WAITING = 10, 50


@dataclass
class _Job:
    id: int
    to: list[str]
    state: str = "waiting"
    """Then `copying`, and `done` or `failed`."""
    models: int = 0
    models_done: int = 0
    bytes: int = 0
    bytes_done: int = 0
    error: str = ""


class SyncJobs(Service):
    def __init__(self, syncer: Syncer, copier: Copier):
        self._syncer = syncer
        self._copier = copier
        self._ids = count(1)
        self.running: dict[asyncio.Task[None], _Job] = {}
        self._ended: deque[_Job] = deque(maxlen=_RESULTS_KEPT)

    def begin(self, wishes: Wishes) -> int:
        if len(self.running) >= _MOST_WAITING:
            raise ApiError(503, f"{_MOST_WAITING} syncs are waiting already; try again later")
        job = _Job(next(self._ids), [each.name for each in wishes.targets])
        self.running[task := asyncio.create_task(self._carry_out(job, wishes))] = job
        task.add_done_callback(lambda _: self._ended.append(self.running.pop(task)))
        return job.id

    async def stop(self) -> None:
        await cancel_all([*self.running])

    def add_to_status(self, status: dict[str, Any]) -> None:
        status["syncs"] = [*map(asdict, (*self._ended, *self.running.values()))]
        for each in status["syncs"]:
            if each["state"] == "copying" and self._copier.running:
                each["bytes_done"] += sum(self._copier.bytes_done.values())

    async def _carry_out(self, job: _Job, wishes: Wishes) -> None:
        sizes: list[int] = []
        skips = [f"{name} {why}" for name, why in why_skipped(wishes.targets).items()]

        async def note(lines: list[Line]) -> None:
            for line in (each for each in lines if "from" in each):  # a copy begins
                job.state, job.models_done, job.bytes_done = "copying", len(sizes), sum(sizes)
                sizes.append(line["size"])
                job.models, job.bytes = max(job.models, len(sizes)), max(job.bytes, sum(sizes))

        copies = (await self._syncer.plan(wishes)).copies
        job.models, job.bytes = len(copies), sum(each.info.size for each in copies)
        try:
            await self._syncer.sync(wishes, note)
        except ApiError as error:
            job.error = str(error)
        arrived = [*filter(_has_arrived, copies)] if job.error else copies
        job.error = "\n".join(filter(None, (job.error, *skips)))
        job.models_done, job.bytes_done = len(arrived), sum(each.info.size for each in arrived)
        job.state = "failed" if job.error else "done"


def _has_arrived(copy: Copy) -> bool:
    listed = (each.listed.get(copy.model) for each in copy.targets)
    return all(each and each.digest == copy.info.digest for each in listed)
