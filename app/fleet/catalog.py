"""Turns the name that a client asked for into the models that may answer, or says why none can."""

import asyncio
from time import monotonic
from typing import NamedTuple

from app.fleet.monitor import Monitor
from app.fleet.pins import Pins
from app.fleet.placement import describe_place, why_out
from app.fleet.power.waker import Waker
from app.fleet.templates import Templates
from app.protocol.errors import ApiError
from app.protocol.names import Source, parse_name
from app.protocol.overflow import SMALLEST_CONTEXT
from app.protocol.requests import LoadOptions, Request
from app.protocol.routes import Kind
from app.protocol.translation import rerank
from app.scheduling.demand import Constraints
from app.scheduling.estimates import forecast
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend, Runner
from app.settings import SettingsRef
from app.settings.schema import AliasSettings

_RECHECK_AFTER = 0.5
"""A miss rereads listings older than this, in case the model has just been pulled."""
_MARGIN = 1.2
"""A prompt that is close to a context goes to a larger one, and need not be tried twice."""


class Target(NamedTuple):
    model: str
    """As it is sent to the backend."""
    constraints: Constraints


class Plan(NamedTuple):
    targets: list[Target]
    """The model asked for, then its fallbacks."""
    fallback_after: float | None = None


class Catalog:
    def __init__(
        self,
        pool: BackendPool,
        monitor: Monitor,
        pins: Pins,
        templates: Templates,
        waker: Waker,
        settings: SettingsRef,
    ):
        self._pins = pins
        self._templates = templates
        self.pool = pool
        self.waker = waker
        self._monitor = monitor
        self._settings = settings

    async def plan(self, request: Request, labels: frozenset[str], backend: str | None) -> Plan:
        settings = self._settings.current
        if request.uses_cloud and not settings.allow_cloud:
            raise cloud_refusal()
        if backend is not None and backend not in self.pool.backends:
            names = ", ".join(self.pool.backends)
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
        if request.route.kind is Kind.EMBED or len(self.pool.generations) > 1:
            plan = plan._replace(targets=[await self._by_build(e, request) for e in plan.targets])
        if request.route.path in self.pool.missing_routes or request.prompt.size > SMALLEST_CONTEXT:
            return plan._replace(targets=[self._with_needs(each, request) for each in plan.targets])
        return plan

    def window(self, key: str) -> int | None:
        """The longest prompt that this name takes, from a request that sets no `num_ctx`."""
        alias = self._settings.current.alias_for(key, self.knows(key))
        asked = LoadOptions(alias.options.get("num_ctx") if alias else None)
        return max(
            (
                min(length, each.info.details.get("context_length") or length)
                for each in self.pool.holders.get(
                    parse_name(alias.target).key if alias else key, ()
                )
                if (not alias or alias.labels <= each.backend.settings.labels)
                and (length := each.heeds(asked).num_ctx or each.context.default)
            ),
            default=None,
        )

    def alias_for(self, request: Request) -> AliasSettings | None:
        settings = self._settings.current
        if not settings.aliases or request.key is None:
            return None
        return settings.alias_for(request.key, self.knows(request.key))

    def knows(self, model: str | None) -> bool:
        return model in self.pool.holders

    def is_available(self, constraints: Constraints) -> bool:
        return bool(self.pool.eligible(constraints, monotonic()))

    def can_be_served(self, constraints: Constraints) -> bool:
        """Now, or once a backend has been woken."""
        return self.is_available(constraints) or bool(self.waker.wakeable(constraints))

    def only_asleep(self, constraints: Constraints) -> list[Runner]:
        """The sleeping backends' copies of the model, unless one that is awake will do."""
        absent = [] if self.is_available(constraints) else self.pool.holding(constraints, False)
        model = constraints.model or ""
        return [each.runners[model] for each in absent if each.is_asleep or each.is_falling_asleep]

    def explain(self, request: Request, plan: Plan) -> ApiError:
        """Why no backend can take any target of the plan."""
        backends = self.pool.backends.values()
        if not self.pool.is_any_up:
            return self.none_up()
        model, constraints = plan.targets[0]
        where = describe_place(constraints.backend, constraints.labels)
        if constraints.pin and (lost := self._pins.refusal(constraints.model or "")):
            return lost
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
        advice = f"; {rerank.ADVICE}" * request.route.reranks
        return ApiError(404, f"model '{model}' not found{advice}")

    def holders_out(self, plan: Plan) -> ApiError | None:
        """A 503, if a backend that is out of use could otherwise have answered."""
        states = {
            backend.name: self._why_out(backend)
            for _, constraints in plan.targets
            for backend in self.pool.holding(constraints, is_available=False)
        }
        if not states:
            return None
        model, out = plan.targets[0].model, ", ".join(map(" is ".join, states.items()))
        return ApiError(503, f"no backend that has model '{model}' is available: {out}")

    def none_up(self, is_private: bool = False) -> ApiError:
        if is_private:
            return ApiError(503, "no backend is up")
        backends = list(self.pool.backends.values())
        reasons = " ".join(f"[{each.name}: {each.health.reason}]" for each in backends[:5])
        advice = "start Ollama, or name its address: `corral serve URL`, or a batch's --backend"
        return ApiError(503, f"no backend is up: {advice}. {reasons}".strip())

    def _why_out(self, backend: Backend) -> str:
        failure = self.waker.failure(backend)
        return f"asleep, and {failure}" if failure and not backend.is_paused else why_out(backend)

    async def _by_build(self, target: Target, request: Request) -> Target:
        wanted = target.constraints
        if request.route.kind is Kind.EMBED:
            wanted = await self._pins.applied_to(wanted)
        elif request.route.answers_in_tokens and wanted.model and wanted.takes_slot:
            wanted = wanted._replace(tried=await self._templates.lacking(wanted.model))
        return target._replace(constraints=wanted)

    def _with_needs(self, target: Target, request: Request) -> Target:
        """The context is rounded up to one that a holder has, so that like calls share a lane."""
        wanted, path = target.constraints, request.route.path
        if path in self.pool.missing_routes:
            wanted = wanted._replace(route=path)
        runners, now = self.pool.holders.get(wanted.model or "", []), monotonic()
        contexts = sorted({each.context_for(wanted.options, now) or 0 for each in runners} - {0})
        if len(contexts) > 1 and request.route.answers_in_tokens:
            tokens = forecast.prompt_tokens(runners[0], request.prompt.size) * _MARGIN
            least = next((each for each in contexts if each >= tokens), contexts[-1])
            wanted = wanted._replace(min_context=least if least > contexts[0] else 0)
        return target._replace(constraints=wanted)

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
