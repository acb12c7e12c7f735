"""Which backends there are, and which of them suit a call."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from app.ollama.inventory import Listed
from app.scheduling.backend import Backend
from app.scheduling.demand import Needs
from app.scheduling.pace import Pace
from app.scheduling.runner import Runner
from app.settings import BackendSettings


class Roster:
    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.holders: dict[str, list[Runner]] = {}
        """By model, including those on backends that are down."""
        self.copies_loaded: Counter[str] = Counter()
        self._allow_cloud = False
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)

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
                backend.forget()
            self.backends[settings.name] = backend
        for backend in former.values():
            if self.backends.get(backend.name) is not backend:
                backend.memory.clear()
                self._set_runners(backend, {})
        for backend in self.backends.values():
            if backend.installed is not None:
                self.take_installed(backend, backend.installed)

    def take_installed(self, backend: Backend, listing: dict[str, Listed]) -> None:
        backend.installed = listing
        servable = {
            model: listed
            for model, listed in listing.items()
            if backend.may_serve(model) and (self._allow_cloud or not listed.is_remote)
        }
        self._set_runners(backend, servable)

    @property
    def is_any_up(self) -> bool:
        return any(backend.health.is_reachable for backend in self.backends.values())

    @property
    def is_settling(self) -> bool:
        """A new backend has yet to be probed, so a call with no backend may be about to get one."""
        return not all(backend.health.was_probed for backend in self.backends.values())

    def candidates(self, needs: Needs, now: float) -> list[Runner]:
        """The runners that may take a call. Doubtful ones count only if there are no others."""
        best: list[Runner] = []
        least_doubt = 4
        for runner in self.holders.get(needs.model or "", ()):
            backend = runner.backend
            if not self.suits(backend, needs) or needs.digest not in (None, runner.listed.digest):
                continue
            doubt = 2 * (backend.name in needs.tried) + runner.is_shunned(needs.options, now)
            if doubt < least_doubt:
                best, least_doubt = [], doubt
            if doubt == least_doubt:
                best.append(runner)
        return best

    def able(self, needs: Needs, now: float) -> list[Backend]:
        if needs.model:
            return [runner.backend for runner in self.candidates(needs, now)]
        return [backend for backend in self.backends.values() if self.suits(backend, needs)]

    @staticmethod
    def suits(backend: Backend, needs: Needs) -> bool:
        return (
            backend.health.is_reachable
            and not (backend.is_draining and needs.takes_slot)
            and needs.labels <= backend.settings.labels
            and needs.backend in (None, backend.name)
            and backend.name not in needs.barred
        )

    def _set_runners(self, backend: Backend, servable: dict[str, Listed]) -> None:
        for model in backend.runners.keys() - servable.keys():
            self.holders[model].remove(backend.runners.pop(model))
            if not self.holders[model]:
                del self.holders[model], self._paces[model]
        for model, listed in servable.items():
            if model not in backend.runners:
                runner = backend.runners[model] = Runner(backend, model, listed, self._paces[model])
                self.holders.setdefault(model, []).append(runner)
                # A model that was removed and is back may still have requests running.
                for lease in backend.leases:
                    if lease.runner and lease.runner.model == model:
                        lease.runner = runner
                        runner.leases[lease] = None
            backend.runners[model].listed = listed
