"""Makes a pull, create, copy or delete end alike on every backend that it applies to."""

from collections import Counter
from collections.abc import Iterable

from app.errors import ApiError
from app.fleet.changes import Changes, Report
from app.fleet.fanout import LostContact, raise_for_failures
from app.fleet.placement import Placement
from app.ollama.changes import Change
from app.ollama.inventory import ModelInfo
from app.scheduling.missed import Missed
from app.scheduling.state import Backend
from app.sync.copier import Copier
from app.sync.missed import MissedLog
from app.sync.plan import Copy, why_not_copyable


class FleetChanges:
    def __init__(self, changes: Changes, copier: Copier, missed: MissedLog):
        self._changes = changes
        self._copier = copier
        self._missed = missed
        self.under_way: Counter[str] = Counter()
        """By model. Background work leaves those alone."""

    async def apply(self, change: Change, placement: Placement, report: Report) -> dict[str, str]:
        """Returns why it did not reach the backends that lacked its source. Raises ApiError."""
        self.under_way[change.model] += 1
        try:
            return await self._apply(change, placement, report)
        finally:
            self.under_way -= Counter([change.model])

    async def _apply(self, change: Change, placement: Placement, report: Report) -> dict[str, str]:
        model, is_delete = change.model, change.path == "/api/delete"
        before = tuple(info.digest for info in _versions(placement.targets, model).values())
        results = await self._changes.apply(change, placement.targets, report)
        done = [each for each, error in results.items() if error is None]
        lost = [each for each, error in results.items() if isinstance(error, LostContact)]
        made = {} if is_delete else _versions(done, model)
        if made or (done and is_delete):
            pull = change.body.decode(errors="replace") if change.path == "/api/pull" else None
            digest = next((info.digest for info in made.values()), None)
            await self._missed.record([*placement.down, *lost], model, Missed(digest, before, pull))
            await self._missed.clear(done, model)
        raise_for_failures(results)
        if not made or change.path == "/api/pull":
            return {}

        # Creating from files records each server's own folder, and so gives several digests.
        source, info = next(iter(made.items()))
        same_engine = (each for each in made if made[each].engine == info.engine)
        unlike = [each for each in same_engine if made[each].digest != info.digest]
        copy = Copy(model, info, source, [*placement.lacking, *unlike])
        failures = await self._spread(copy, report)
        unreached = (each for each in placement.lacking if each in failures)
        return {each.name: f"lacks {change.source}" for each in unreached}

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
            failures = {each: str(error) for each, error in results.items() if error}
            await self._missed.clear(results.keys() - failures.keys(), copy.model)
        for backend, why in failures.items():
            await report([{"status": f"no copy reached {backend.name}: {why}"}])
        return failures


def _versions(backends: Iterable[Backend], model: str) -> dict[Backend, ModelInfo]:
    return {each: info for each in backends if (info := (each.installed or {}).get(model))}
