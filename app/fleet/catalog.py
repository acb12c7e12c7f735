"""Turns the name that a client asked for into the models that may answer, or says why none can."""

import asyncio
from time import monotonic
from typing import NamedTuple

from app.fleet.monitor import Monitor
from app.ollama.errors import ApiError
from app.ollama.names import Source, parse_name
from app.ollama.requests import Request
from app.ollama.routes import Kind
from app.scheduling.backend import Backend
from app.scheduling.demand import Needs, describe_place
from app.scheduling.roster import Roster
from app.settings import Live

_RECHECK_AFTER = 0.5
"""A miss rereads listings older than this, in case the model has just been pulled."""


class Target(NamedTuple):
    model: str
    """As it is sent to the backend."""
    needs: Needs


class Plan(NamedTuple):
    targets: list[Target]
    """The model asked for, then its fallbacks."""
    fallback_after: float | None = None


class Catalog:
    def __init__(self, roster: Roster, monitor: Monitor, live: Live):
        self._roster = roster
        self._monitor = monitor
        self._live = live

    async def plan(self, request: Request, labels: frozenset[str], backend: str | None) -> Plan:
        settings = self._live.settings
        if request.uses_cloud and not settings.allow_cloud:
            raise cloud_refusal()
        if backend is not None and backend not in self._roster.backends:
            names = ", ".join(self._roster.backends)
            raise ApiError(400, f"no backend is named {backend[:200]!r}; there are {names}")

        name = request.name
        if name is None or name.source is Source.CLOUD:  # needs no installed model
            return Plan([Target(request.model, Needs(None, labels, backend, takes_slot=False))])
        takes_slot = request.route.kind is not Kind.SHOW and not request.unloads
        needs = Needs(name.key, labels, backend, options=request.options, takes_slot=takes_slot)
        plan = Plan([Target(request.model, needs)])
        if alias := settings.aliases_by_key.get(name.key):
            targets = [self._target(alias.target, needs._replace(labels=labels | alias.labels))]
            targets += [self._target(model, needs) for model in alias.fallback]
            plan = Plan(targets, alias.fallback_after)

        wanted = plan.targets[0].needs
        if not self.knows(wanted.model):
            await self._monitor.refresh_installed(_RECHECK_AFTER)
        while self._monitor.first_probes and not self.is_available(wanted):
            await asyncio.wait(self._monitor.first_probes, return_when=asyncio.FIRST_COMPLETED)
        return plan

    def knows(self, model: str | None) -> bool:
        return model in self._roster.holders

    def is_available(self, needs: Needs) -> bool:
        return bool(self._roster.able(needs, monotonic()))

    def holders(self, plan: Plan) -> list[Backend]:
        """The backends that are up and have the plan's first model."""
        needs = plan.targets[0].needs
        runners = self._roster.holders.get(needs.model or "", ())
        return [each.backend for each in runners if self._roster.suits(each.backend, needs)]

    def explain(self, request: Request, plan: Plan) -> ApiError:
        """Why no backend can take any target of the plan."""
        backends = self._roster.backends.values()
        if not self._roster.is_any_up:
            return self.none_up()
        model, needs = plan.targets[0]
        where = describe_place(needs.backend, needs.labels)
        if unavailable := self.holders_out(plan):
            return unavailable
        if needs.model is None:
            return ApiError(503, f"no backend is available{where}")
        if self.knows(needs.model):
            return ApiError(404, f"model '{model}' not found on a backend{where}")

        for backend in backends:
            if needs.model in (backend.installed or ()):
                if backend.may_serve(needs.model):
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
            for _, needs in plan.targets
            for runner in self._roster.holders.get(needs.model or "", ())
            if needs.labels <= (backend := runner.backend).settings.labels
            and needs.backend in (None, backend.name)
            and not self._roster.suits(backend, needs)
        }
        if not states:
            return None
        model, out = plan.targets[0].model, ", ".join(map(" is ".join, states.items()))
        return ApiError(503, f"no backend that has model '{model}' is available: {out}")

    def none_up(self) -> ApiError:
        backends = list(self._roster.backends.values())
        reasons = " ".join(f"[{each.name}: {each.health.reason}]" for each in backends[:5])
        advice = "start Ollama, or name its address: `corral serve URL`, or a batch's --backend"
        return ApiError(503, f"no backend is up: {advice}. {reasons}".strip())

    def _target(self, model: str, needs: Needs) -> Target:
        name = parse_name(model)
        if name.source is not Source.CLOUD:
            return Target(model, needs._replace(model=name.key))
        if not self._live.settings.allow_cloud:
            raise cloud_refusal()
        return Target(model, needs._replace(model=None, takes_slot=False))


def cloud_refusal() -> ApiError:
    return ApiError(
        403, "this would use a backend's ollama.com account; set allow_cloud: true to permit it"
    )
