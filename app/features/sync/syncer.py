"""`corral sync`, and the same work in the background: catching up, and `sync.auto`."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from app.features.sync.copier import Copier, leftovers
from app.features.sync.intentions import Intentions, Superseded
from app.features.sync.plan import Chore, Copy, SyncPlan, catching_up, plan
from app.fleet.changes import Changes, Report
from app.fleet.monitor import Monitor
from app.fleet.placement import lacked_by, skipping_lines, why_skipped
from app.fleet.progress import Line
from app.protocol.changes import Change, read_change
from app.protocol.errors import ApiError
from app.protocol.missed import Missed
from app.runtime.services import Service
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend, Runner
from app.settings import SettingsRef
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


class Syncer(Service):
    is_exclusive = True

    def __init__(
        self,
        pool: BackendPool,
        monitor: Monitor,
        changes: Changes,
        copier: Copier,
        intentions: Intentions,
        settings: SettingsRef,
    ):
        self._pool = pool
        self._monitor = monitor
        self._changes = changes
        self._copier = copier
        self._intentions = intentions
        self._settings = settings
        self._failures: dict[tuple[str, str], _Failure] = {}

    async def sync(self, wishes: Wishes, report: Report) -> None:
        """Raises ApiError at the end if anything could not be done."""
        if wishes.is_dry_run:
            copies, problems = await self.plan(wishes)
            await report([*map(_announcement, copies)])
        else:
            async with self._copier.turn():
                if wishes.source:
                    await self._choose_versions(wishes, wishes.source)
                copies, problems = await self.plan(wishes)
                await self._copier.clean_up()
                for copy in copies:
                    await report([_announcement(copy)])
                    results = await self._copier.copy(copy, report)
                    problems += [
                        f"{copy.model} did not reach {each.name}: {error}"
                        for each, error in results.items()
                        if error
                    ]
        await report(skipping_lines(why_skipped(wishes.targets)))
        if problems:
            raise ApiError(502, "\n".join(problems))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            await self._intentions.refresh()
            backends = self._pool.backends.values()
            has_leftovers = not self._copier.running and any(map(leftovers, backends))
            if has_leftovers or self._next_chore():
                with suppress(ApiError):  # the cluster's store is down, which status says
                    async with self._copier.turn():
                        await self._intentions.refresh()  # another replica may just have done it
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
        for model, backend in self._survivors():
            advice = f"delete it again, or spread it with `corral sync {model}`"
            status["warnings"].append(
                f"{backend.name} has its own {model}, which was deleted; {advice}"
            )
        chores = self._chores() if self._failures else ()
        pending = {(chore.seen.backend.name, chore.model) for chore in chores}
        status["warnings"] += [each.text for key, each in self._failures.items() if key in pending]

    async def plan(self, wishes: Wishes) -> SyncPlan:
        return plan(self._pool, await self._models(wishes), wishes.targets, wishes.source)

    async def _models(self, wishes: Wishes) -> list[str]:
        await self._monitor.settle()
        await self._monitor.refresh_installed()
        await self._intentions.refresh()
        every = (
            model
            for model, runners in self._pool.holders.items()
            if any(
                each.backend.can_change(model) and wishes.source in (None, each.backend)
                for each in runners
                if not each.is_stale  # such a copy is spread only if the model is named
            )
        )
        return sorted(wishes.models or every)

    async def _choose_versions(self, wishes: Wishes, source: Backend) -> None:
        """`--from` is the operator's last word, also for backends that were waiting or are down."""
        for model in await self._models(wishes):
            async with self._intentions.writing(model):
                can_give = source.health.is_reachable and source.can_change(model)
                if not can_give or not (chosen := source.runners.get(model)):
                    continue
                behind = [each for each in wishes.targets if self._is_behind(each, chosen)]
                outdated = sorted(self._intentions.known_versions(model, wishes.targets))
                missed = Missed(chosen.info.digest, tuple(outdated))
                await self._intentions.record(behind, model, missed)
                await self._intentions.record({source} & {*wishes.targets}, model, None)

    def _is_behind(self, backend: Backend, chosen: Runner) -> bool:
        """A build for another engine is the same version, and stays, as it would if it were up."""
        has = backend.listed.get(chosen.model)
        is_spared = has is not None and has.engine != chosen.info.engine
        is_waiting = chosen.model in self._pool.missed_by(backend)
        is_away = not backend.health.is_reachable and not is_spared
        return backend.may_be_given(chosen.model) and (is_waiting or is_away)

    def _next_chore(self) -> Chore | None:
        for chore in self._chores():
            failure = self._failures.get((chore.seen.backend.name, chore.model))
            is_pausing = failure and monotonic() < failure.retry_at
            source = chore.action.source if isinstance(chore.action, Copy) else chore.seen.backend
            is_pausing = is_pausing or source.is_paused or chore.seen.backend.is_paused
            if not is_pausing and chore.model not in self._intentions.being_changed:
                return chore
        return None

    def _chores(self) -> Iterator[Chore]:
        survivors = [*self._survivors()]
        for chore in catching_up(self._pool):
            if (chore.model, chore.seen.backend) not in survivors:
                yield chore
        for backend in self._pool.backends.values() if self._settings.current.sync.auto else ():
            lacked = set(lacked_by(backend, self._pool)) - {
                *self._pool.missed_by(backend),
                *dict(survivors),
            }
            for copy in plan(self._pool, sorted(lacked), [backend]).copies:
                yield Chore(copy.model, copy.seen[backend], copy)

    def _survivors(self) -> Iterator[tuple[str, Backend]]:
        """Deleted models of which a backend kept another version, which `auto` must not spread."""
        is_auto = self._settings.current.sync.auto and self._pool.missed
        for backend in self._pool.backends.values() if is_auto else ():
            for model, missed in self._pool.missed_by(backend).items():
                holders = self._pool.holders.get(model, ())
                others = (e for e in holders if model not in self._pool.missed_by(e.backend))
                if missed.digest is None and model in backend.runners and not any(others):
                    yield model, backend

    async def _do(self, chore: Chore) -> None:
        name, model = chore.seen.backend.name, chore.model
        earlier = self._failures.pop((name, model), None)
        try:
            with self._intentions.in_background(model):
                await self._carry_out(chore)
        except Superseded:
            pass  # it is planned again from what is wanted now
        except ApiError as error:
            pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _FIRST_PAUSE
            text = f"{name} could not catch up on {model}, and will try again: {error}"
            self._failures[name, model] = _Failure(pause, monotonic() + pause, text)
            log.warning("%s", text)

    async def _carry_out(self, chore: Chore) -> None:
        model, seen, action = chore
        if isinstance(action, Copy):
            if (error := (await self._copier.copy(action, _ignore))[seen.backend]) is None:
                return
            if isinstance(error, Superseded) or not (seen.missed and seen.missed.pull):
                raise error
            action = read_change("/api/pull", seen.missed.pull.encode())
        if action is None and seen.missed and seen.missed.digest not in (None, seen.digest):
            await self._confirm_giving_up(chore)
        if action is None or action.is_delete:
            async with self._intentions.writing(model), self._intentions.committing(model, seen):
                if action:
                    await self._repeat(action, seen.backend)
                await self._intentions.record([seen.backend], model, None)
            return
        async with self._intentions.writing(model):  # a pull is long, so it may be interrupted
            await self._intentions.confirm(model, seen)
            await self._repeat(action, seen.backend)
            await self._intentions.record([seen.backend], model, self._left_after_pull(chore))

    async def _confirm_giving_up(self, chore: Chore) -> None:
        """A version that another replica has just made may not be in this one's listings yet."""
        reachable = (each for each in self._pool.backends.values() if each.health.is_reachable)
        await asyncio.gather(*map(self._monitor.await_installed, reachable))
        if chore not in catching_up(self._pool):
            raise Superseded(f"{chore.model} changed meanwhile")

    async def _repeat(self, change: Change, backend: Backend) -> None:
        if error := (await self._changes.apply(change, [backend], _ignore))[backend]:
            raise error
        verb = change.path.removeprefix("/api/")
        log.info("%s has made its missed %s of %s", backend.name, verb, change.model)

    def _left_after_pull(self, chore: Chore) -> Missed | None:
        """A pull gets whatever the registry has by now, which may not be the fleet's version."""
        missed, got = chore.seen.missed, chore.seen.backend.listed.get(chore.model)
        if not (missed and missed.digest and got) or got.digest == missed.digest:
            return None
        wanted = (each.info for each in self._pool.holders.get(chore.model, ()))
        if any(each.digest == missed.digest and each.engine != got.engine for each in wanted):
            return None
        return Missed(missed.digest, (*missed.outdated, got.digest))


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
