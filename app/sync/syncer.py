"""`corral sync`, and the same work in the background: catching up, and `sync.auto`."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from app.errors import ApiError
from app.fleet.changes import Changes, Report
from app.fleet.monitor import Monitor
from app.fleet.placement import skipping_lines, why_skipped
from app.fleet.progress import Line
from app.ollama.changes import read_change
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.sync.copier import Copier, leftovers
from app.sync.fleet_changes import FleetChanges
from app.sync.missed import MissedLog
from app.sync.plan import Chore, Copy, Plan, catching_up, plan
from app.telemetry.logs import log

_LOOK_EVERY = 0.5
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 600.0


class Wishes(NamedTuple):
    models: list[str]
    """None of them means all."""
    targets: list[Backend]
    source: Backend | None
    is_dry_run: bool


class _Failure(NamedTuple):
    pause: float
    retry_at: float
    text: str


class Syncer:
    def __init__(
        self,
        pool: BackendPool,
        monitor: Monitor,
        changes: Changes,
        fleet_changes: FleetChanges,
        copier: Copier,
        missed: MissedLog,
        settings: SettingsRef,
    ):
        self._pool = pool
        self._monitor = monitor
        self._changes = changes
        self._fleet_changes = fleet_changes
        self._copier = copier
        self._missed = missed
        self._settings = settings
        self._failures: dict[tuple[str, str], _Failure] = {}

    async def sync(self, wishes: Wishes, report: Report) -> None:
        """Raises ApiError at the end if anything could not be done."""
        if wishes.is_dry_run:
            copies, problems = await self._plan(wishes)
            await report([*map(_announcement, copies)])
        else:
            async with self._copier.turn():
                copies, problems = await self._plan(wishes)
                await self._copier.clean_up()
                for copy in copies:
                    await report([_announcement(copy)])
                    results = await self._copier.copy(copy, report)
                    reached = (each for each in results if not results[each])
                    await self._missed.clear(reached, copy.model)
                    problems += [
                        f"{copy.model} did not reach {each.name}: {error}"
                        for each, error in results.items()
                        if error
                    ]
        await report(skipping_lines(why_skipped(wishes.targets)))
        if problems:
            raise ApiError(502, "\n".join(problems))

    async def keep_in_step(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            await self._missed.refresh()
            backends = self._pool.backends.values()
            has_leftovers = not self._copier.running and any(map(leftovers, backends))
            if has_leftovers or self._next_chore():
                with suppress(ApiError):  # the cluster's store is down, which status says
                    async with self._copier.turn():
                        await self._missed.refresh()  # another replica may just have done it
                        await self._monitor.refresh_installed()
                        await self._copier.clean_up()
                        if chore := self._next_chore():
                            await self._do(chore)

    def add_to_status(self, status: dict[str, Any]) -> None:
        copy = self._copier.running
        for entry in status["backends"]:
            if copy and any(each.name == entry["name"] for each in copy.targets):
                done = sum(self._copier.bytes_done.values())
                entry["receiving"] = {
                    "model": copy.model,
                    "from": copy.source.name,
                    "completed": done,
                    "total": copy.info.size,
                }
        chores = self._chores() if self._failures else ()
        pending = {(chore.backend.name, chore.model) for chore in chores}
        status["warnings"] += [each.text for key, each in self._failures.items() if key in pending]

    async def _plan(self, wishes: Wishes) -> Plan:
        await self._monitor.settle()
        await self._monitor.refresh_installed()
        await self._missed.refresh()
        source = wishes.source
        models = wishes.models or [
            model
            for model, runners in self._pool.holders.items()
            if any(
                each.backend.can_change(model) and source in (None, each.backend)
                for each in runners
            )
        ]
        return plan(self._pool, sorted(models), wishes.targets, source)

    def _next_chore(self) -> Chore | None:
        for chore in self._chores():
            failure = self._failures.get((chore.backend.name, chore.model))
            is_pausing = failure and monotonic() < failure.retry_at
            if not is_pausing and chore.model not in self._fleet_changes.under_way:
                return chore
        return None

    def _chores(self) -> Iterator[Chore]:
        yield from catching_up(self._pool)
        for backend in self._pool.backends.values() if self._settings.current.sync.auto else ():
            for copy in plan(self._pool, self._pool.lacked_by(backend), [backend]).copies:
                yield Chore(backend, copy.model, copy)

    async def _do(self, chore: Chore) -> None:
        backend, model, action = chore
        error, missed = None, self._pool.missed.get((backend.name, model))
        if isinstance(action, Copy):
            error = (await self._copier.copy(action, _ignore))[backend]
            pull = missed.pull if missed and error else None
            action = read_change("/api/pull", pull.encode()) if pull else None
        if action:
            error = (await self._changes.apply(action, [backend], _ignore))[backend]
            verb, change = "failed at" if error else "has made", action.path.removeprefix("/api/")
            log.info("%s %s its missed %s of %s", backend.name, verb, change, model)
        earlier = self._failures.pop((backend.name, model), None)
        if error:
            pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _FIRST_PAUSE
            text = f"{backend.name} could not catch up on {model}, and will try again: {error}"
            self._failures[backend.name, model] = _Failure(pause, monotonic() + pause, text)
            log.warning("%s", text)
        elif self._pool.missed.get((backend.name, model)) == missed:  # and not a newer change
            await self._missed.clear([backend], model)


def _announcement(copy: Copy) -> Line:
    targets = [each.name for each in copy.targets]
    status = f"{copy.model} from {copy.source.name} to {', '.join(targets)}"
    return {
        "status": status,
        "model": copy.model,
        "from": copy.source.name,
        "to": targets,
        "size": copy.info.size,
    }


async def _ignore(lines: list[Line]) -> None:
    pass
