"""Turns the name that a client asked for into the models that may answer, or says why none can."""

import asyncio
from time import monotonic
from typing import NamedTuple

from app.errors import ApiError
from app.fleet.monitor import Monitor
from app.ollama.names import Source, parse_name
from app.ollama.requests import Request
from app.ollama.routes import Kind
from app.scheduling.demand import Constraints, describe_place
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.settings.schema import AliasSettings

_RECHECK_AFTER = 0.5
"""A miss rereads listings older than this, in case the model has just been pulled."""
_FEWEST_CHARACTERS_A_TOKEN = 2.5


class Target(NamedTuple):
    model: str
    """As it is sent to the backend."""
    constraints: Constraints


class Plan(NamedTuple):
    targets: list[Target]
    """The model asked for, then its fallbacks."""
    fallback_after: float | None = None


class Catalog:
    def __init__(self, pool: BackendPool, monitor: Monitor, settings: SettingsRef):
        self._pool = pool
        self._monitor = monitor
        self._settings = settings

    async def plan(self, request: Request, labels: frozenset[str], backend: str | None) -> Plan:
        settings = self._settings.current
        if request.uses_cloud and not settings.allow_cloud:
            raise cloud_refusal()
        if backend is not None and backend not in self._pool.backends:
            names = ", ".join(self._pool.backends)
            raise ApiError(400, f"no backend is named {backend[:200]!r}; there are {names}")

        name = request.name
        if name is None or name.source is Source.CLOUD:  # needs no installed model
            anywhere = Constraints(None, labels, backend, takes_slot=False)
            return Plan([Target(request.model, anywhere)])
        takes_slot = not request.is_lookup
        constraints = Constraints(
            name.key, labels, backend, options=request.options, takes_slot=takes_slot
        )
        plan = Plan([Target(request.model, constraints)])
        if alias := self.alias_for(request):
            labelled = constraints._replace(labels=labels | alias.labels)
            targets = [self._target(alias.target, labelled)]
            targets += [self._target(model, constraints) for model in alias.fallback]
            plan = Plan(targets, alias.fallback_after)

        wanted = plan.targets[0].constraints
        if not self.knows(wanted.model):
            await self._monitor.refresh_installed(_RECHECK_AFTER)
        while self._monitor.first_probes and not self.is_available(wanted):
            await asyncio.wait(self._monitor.first_probes, return_when=asyncio.FIRST_COMPLETED)
        targets = plan.targets
        if request.route.path in self._pool.missing_routes:
            targets = [self._barring_unfit(each, request) for each in targets]
        if self._pool.has_other_kinds and request.is_lookup:  # Ollama knows more about a model
            targets = [*map(self._preferring_ollama, targets)]
        elif self._pool.has_contexts and request.options.num_ctx is None:
            targets = [self._avoiding_short(each, request) for each in targets]
        return plan if targets is plan.targets else plan._replace(targets=targets)

    def alias_for(self, request: Request) -> AliasSettings | None:
        settings = self._settings.current
        if not settings.aliases or request.key is None:
            return None
        return settings.alias_for(request.key, self.knows(request.key))

    def knows(self, model: str | None) -> bool:
        return model in self._pool.holders

    def is_available(self, constraints: Constraints) -> bool:
        return bool(self._pool.eligible(constraints, monotonic()))

    def holders(self, plan: Plan) -> list[Backend]:
        """The backends that are up and have the plan's first model."""
        constraints = plan.targets[0].constraints
        runners = self._pool.holders.get(constraints.model or "", ())
        return [
            each.backend for each in runners if self._pool.is_eligible(each.backend, constraints)
        ]

    def explain(self, request: Request, plan: Plan) -> ApiError:
        """Why no backend can take any target of the plan."""
        backends = self._pool.backends.values()
        if not self._pool.is_any_up:
            return self.none_up()
        model, constraints = plan.targets[0]
        where = describe_place(constraints.backend, constraints.labels)
        if unavailable := self.holders_out(plan):
            return unavailable
        if constraints.model is None:
            return ApiError(503, f"no backend is available{where}")
        if self.knows(constraints.model):
            return ApiError(404, f"model '{model}' not found on a backend{where}")

        for backend in backends:
            if constraints.model in (backend.installed or ()):
                if backend.may_serve(constraints.model):
                    return cloud_refusal()
                why = f"{backend.name} has it, but its `models` setting leaves it out"
                return ApiError(404, f"model '{model}' not found: {why}")
        # A 404 here would make `ollama run` start a download of what may well be installed.
        unheard = ", ".join(backend.name for backend in backends if backend.installed is None)
        if unheard and request.route.kind is Kind.SHOW:
            return ApiError(503, f"model '{model}' may be on {unheard}, which has not answered yet")
        if request.route.kind is Kind.EMBED:
            return ApiError(404, f'model "{model}" not found, try pulling it first')
        return ApiError(404, f"model '{model}' not found")

    def holders_out(self, plan: Plan) -> ApiError | None:
        """A 503, if a backend that is down or draining could otherwise have answered."""
        states = {
            backend.name: "draining" if backend.health.is_reachable else "down"
            for _, constraints in plan.targets
            for backend in self.absent_holders(constraints)
        }
        if not states:
            return None
        model, out = plan.targets[0].model, ", ".join(map(" is ".join, states.items()))
        return ApiError(503, f"no backend that has model '{model}' is available: {out}")

    def absent_holders(self, constraints: Constraints) -> list[Backend]:
        """Those that could take the call if they were not down or draining."""
        return [
            backend
            for runner in self._pool.holders.get(constraints.model or "", ())
            if constraints.labels <= (backend := runner.backend).settings.labels
            and constraints.backend in (None, backend.name)
            and constraints.digest in (None, runner.info.digest)
            and backend.name not in constraints.barred
            and not self._pool.is_eligible(backend, constraints)
        ]

    def none_up(self, is_private: bool = False) -> ApiError:
        if is_private:
            return ApiError(503, "no backend is up")
        backends = list(self._pool.backends.values())
        reasons = " ".join(f"[{each.name}: {each.health.reason}]" for each in backends[:5])
        advice = "start Ollama, or name its address: `corral serve URL`, or a batch's --backend"
        return ApiError(503, f"no backend is up: {advice}. {reasons}".strip())

    def _barring_unfit(self, target: Target, request: Request) -> Target:
        """If none has the route, one is still asked, and its own 404 is passed on."""
        runners = self._pool.holders.get(target.constraints.model or "", ())
        unfit = frozenset(
            each.backend.name
            for each in runners
            if request.route.path in each.backend.missing_routes
        )
        if len(unfit) == len(runners):
            return target
        return target._replace(constraints=target.constraints._replace(barred=unfit))

    def _preferring_ollama(self, target: Target) -> Target:
        backends = self._pool.backends.values()
        others = frozenset(each.name for each in backends if not each.server.is_ollama)
        return target._replace(constraints=target.constraints._replace(tried=others))

    def _avoiding_short(self, target: Target, request: Request) -> Target:
        """Ollama silently cuts a prompt that is longer than its default context."""
        model = target.constraints.model or ""
        needed = min(
            request.prompt.size / _FEWEST_CHARACTERS_A_TOKEN,
            max(self._pool.contexts(model), default=0),
        )
        runners = self._pool.holders.get(model, ())
        short = frozenset(
            each.backend.name for each in runners if (each.default_context or needed) < needed
        )
        return target._replace(constraints=target.constraints._replace(tried=short))

    def _target(self, model: str, constraints: Constraints) -> Target:
        name = parse_name(model)
        if name.source is not Source.CLOUD:
            return Target(model, constraints._replace(model=name.key))
        if not self._settings.current.allow_cloud:
            raise cloud_refusal()
        return Target(model, constraints._replace(model=None, takes_slot=False))


def cloud_refusal() -> ApiError:
    return ApiError(
        403, "this would use a backend's ollama.com account; set allow_cloud: true to permit it"
    )
