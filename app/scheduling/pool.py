"""Which backends there are, and which models each may serve."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from app.protocol.inventory import Listing
from app.protocol.missed import Missed, MissedChanges
from app.protocol.names import is_temporary
from app.scheduling.demand import Constraints
from app.scheduling.estimates.speed import SpeedStats
from app.scheduling.policy import filters
from app.scheduling.state import Backend, Lease, Runner
from app.settings import BackendSettings


class BackendPool:
    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.holders: dict[str, list[Runner]] = {}
        """By model, including those on backends that are down."""
        self.copies_loaded: Counter[str] = Counter()
        self.missing_routes: set[str] = set()
        """Those that any backend has ever lacked."""
        self.missed: MissedChanges = {}
        self.reclaimable: dict[Lease, None] = {}
        """Hedges, and low-priority work."""
        self.has_other_kinds = False
        """Some backend has been seen that is not Ollama."""
        self.generations: set[str] = set()
        self.on_replaced: Callable[[Runner, str], None] = lambda runner, old_build: None
        self._allow_cloud = False
        self._fleet_speeds: defaultdict[str, SpeedStats] = defaultdict(SpeedStats)

    def __contains__(self, backend: Backend) -> bool:
        return self.backends.get(backend.name) is backend

    def configure(self, wanted: Sequence[BackendSettings], allow_cloud: bool) -> None:
        """A backend that keeps its name and address keeps its leases and all that was learned."""
        self._allow_cloud = allow_cloud
        former, self.backends = self.backends, {}
        for turn, settings in enumerate(wanted, -len(wanted)):
            backend = former.get(settings.name)
            if backend is None or backend.settings.url != settings.url:
                backend = Backend(settings, self.copies_loaded)
                backend.last_turn = turn  # as listed, whichever answers its first probe first
            slots_changed = backend.settings.slots != settings.slots
            backend.settings = settings
            if slots_changed:
                backend.reset()
            self.backends[settings.name] = backend
        for backend in former.values():
            if backend not in self:
                backend.memory.clear()
                self._set_runners(backend, {})
        self.take_missed(self.missed)

    def take_missed(self, missed: MissedChanges) -> None:
        self.missed = missed
        for backend in self.backends.values():
            if backend.installed is not None:
                self.update_installed(backend, backend.listed)

    def update_installed(self, backend: Backend, listing: Listing) -> None:
        missed = self.missed_by(backend)
        backend.listed = listing
        backend.installed = {
            model: info
            for model, info in listing.items()
            if not is_temporary(model)
            and not (model in missed and missed[model].deletes(info.digest))
        }
        servable = {
            model: info
            for model, info in backend.installed.items()
            if backend.may_serve(model) and (self._allow_cloud or not info.is_remote)
        }
        changed = filter(None, map(backend.runners.get, (*backend.changes, *missed)))
        builds = {runner: runner.build for runner in changed}
        self._set_runners(backend, servable)
        for runner, build in builds.items():
            if runner.build != build or runner.model not in servable:
                self.on_replaced(runner, build)
        for model, runner in backend.runners.items():
            runner.is_stale = model in missed and missed[model].replaces(runner.info.digest)

    def missed_by(self, backend: Backend) -> dict[str, Missed]:
        """By model."""
        return {
            model: each
            for own in (backend.name, backend.settings.machine)
            for (whose, model), each in self.missed.items()
            if whose == own
        }

    @property
    def is_any_up(self) -> bool:
        """One that can be woken counts."""
        return any(each.is_up_or_asleep for each in self.backends.values())

    @property
    def has_unprobed(self) -> bool:
        """A new backend has yet to be probed, so a call with no backend may be about to get one."""
        return not all(backend.health.was_probed for backend in self.backends.values())

    def leases(self) -> list[Lease]:
        return [lease for backend in self.backends.values() for lease in backend.leases]

    def candidates(self, constraints: Constraints, now: float) -> list[Runner]:
        return filters.candidates(self.holders.get(constraints.model or "", []), constraints, now)

    def eligible(self, constraints: Constraints, now: float) -> list[Backend]:
        if constraints.model:
            return [runner.backend for runner in self.candidates(constraints, now)]
        suiting = (each for each in self.backends.values() if filters.suits(each, constraints))
        return [each for each in suiting if filters.is_available(each, constraints)]

    def least_busy(self, constraints: Constraints, now: float) -> Backend | None:
        backends, tried = self.eligible(constraints, now), constraints.tried
        return min(backends, key=lambda each: (each.name in tried, len(each.leases)), default=None)

    def holding(self, constraints: Constraints, is_available: bool) -> list[Backend]:
        """All that suit the call, preferred or not: the available ones, or the others."""
        runners = self.holders.get(constraints.model or "", [])
        backends = (each.backend for each in runners if filters.is_suitable(each, constraints))
        return [e for e in backends if filters.is_available(e, constraints) == is_available]

    def _set_runners(self, backend: Backend, servable: Listing) -> None:
        for model in [each for each in backend.runners if each not in servable]:
            self.holders[model].remove(backend.runners.pop(model))
            if not self.holders[model]:
                del self.holders[model], self._fleet_speeds[model]
        for model, info in servable.items():
            if model not in backend.runners:
                runner = Runner(backend, model, info, self._fleet_speeds[model])
                backend.runners[model] = runner
                self.holders.setdefault(model, []).append(runner)
                # A model that was removed and is back may still have requests running.
                for lease in backend.leases:
                    if lease.runner and lease.runner.model == model:
                        runner.leases[lease], lease.runner = lease.runner.leases.pop(lease), runner
            backend.runners[model].info = info
