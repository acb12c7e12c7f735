"""Makes a pull, create, copy or delete end alike on every backend that it applies to."""

from collections.abc import Awaitable, Callable

from app.features.sync.copier import Copier
from app.features.sync.intentions import Intentions
from app.features.sync.plan import Copy, copy_from, why_not_copyable
from app.fleet.changes import Changes, Report
from app.fleet.fanout import raise_for_failures
from app.fleet.monitor import Monitor
from app.fleet.placement import Placement, place
from app.protocol.changes import Change
from app.protocol.errors import ApiError
from app.protocol.missed import Missed
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend, Runner


class FleetChanges:
    def __init__(
        self,
        pool: BackendPool,
        monitor: Monitor,
        changes: Changes,
        copier: Copier,
        intentions: Intentions,
    ):
        self._pool = pool
        self._monitor = monitor
        self._changes = changes
        self._copier = copier
        self._intentions = intentions

    async def apply(
        self,
        change: Change,
        backends: list[Backend],
        on_placed: Callable[[Placement], Awaitable[None]],
        report: Report,
    ) -> dict[str, str]:
        """Returns why it did not reach the backends that lacked its source. Raises ApiError."""
        with self._intentions.changing(change.model):
            async with self._intentions.writing(change.model):
                await self._monitor.refresh_installed()
                await on_placed(placement := place(change, backends))
                made = await self._apply(change, backends, placement, report)
                if not made or change.path == "/api/pull":
                    return {}
                # Creating from files records each server's folder, and so gives several digests.
                first = made[0]
                same_engine = (each for each in made if each.info.engine == first.info.engine)
                unlike = [
                    each.backend for each in same_engine if each.info.digest != first.info.digest
                ]
                copy = copy_from(first, [*placement.lacking, *unlike], self._pool)
            failures = await self._spread(copy, report)
        unreached = (each for each in placement.lacking if each in failures)
        return {each.name: f"lacks {change.source}" for each in unreached}

    async def _apply(
        self, change: Change, backends: list[Backend], placement: Placement, report: Report
    ) -> list[Runner]:
        """Returns the runners that have the result.

        It is recorded for the others as soon as it is known, so a hang-up or a crash loses nothing.
        """
        model, intentions = change.model, self._intentions
        outdated = tuple(sorted(intentions.known_versions(model, backends)))
        pull = change.body.decode(errors="replace") if change.path == "/api/pull" else None
        waiting = [each for each in backends if model in self._pool.missed_by(each)]
        behind = [*placement.targets, *placement.down, *placement.lacking, *waiting]
        done: list[Backend] = []

        async def on_done(backend: Backend) -> None:
            if not change.is_delete and model not in backend.listed:
                raise ApiError(502, "it reported success, but does not list the model")
            done.append(backend)
            if len(done) == 1 and not change.is_delete:
                missed = Missed(backend.listed[model].digest, outdated, pull)
                await intentions.record(behind, model, missed)
                if len(backends) == len(self._pool.backends):
                    await intentions.cancel_absent_deletes(model)
            await intentions.record([backend], model, None)

        earlier = {each: self._pool.missed_by(each).get(model) for each in behind}
        if change.is_delete:
            await intentions.record(behind, model, Missed(None, outdated))
        results = await self._changes.apply(change, placement.targets, report, on_done)
        for backend, missed in () if done else earlier.items():  # it failed everywhere
            await intentions.record([backend], model, missed)
        raise_for_failures(results)
        made = (each.runners.get(model) for each in placement.targets if not change.is_delete)
        return [*filter(None, made)]

    async def _spread(self, copy: Copy, report: Report) -> dict[Backend, str]:
        if not copy.targets:
            return {}
        failures = dict.fromkeys(copy.targets, why_not_copyable(copy.model, copy.info))
        if not any(failures.values()):
            try:
                async with self._copier.turn():
                    results = await self._copier.copy(copy, report)
            except ApiError as error:  # the cluster's store is down
                results = dict.fromkeys(copy.targets, error)
            failures = {
                each: str(error)
                for each, error in results.items()
                if error and not _has(each, copy)  # another replica may have been first
            }
        for backend, why in failures.items():
            await report([{"status": f"no copy reached {backend.name}: {why}"}])
        return failures


def _has(backend: Backend, copy: Copy) -> bool:
    return copy.model in backend.listed and backend.listed[copy.model].digest == copy.info.digest
