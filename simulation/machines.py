"""A simulated backend that keeps a record of its work, and suffers faults."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic
from typing import Any

from aiohttp import web

from simulation.checks.evidence import NOTICED_WITHIN
from simulation.history import History, Period, Visit, version
from simulation.setup import CONTEXTS, MachinePlan
from simulator.inference import Sabotage
from simulator.other_servers import SimulatedLlamaCpp, SimulatedOpenAI, SimulatedRouter
from simulator.server import SimulatedOllama
from simulator.virtual.loop import running_loop
from simulator.wire import Refusal

_KINDS = {
    "ollama": SimulatedOllama,
    "llama.cpp": SimulatedLlamaCpp,
    "router": SimulatedRouter,
    "openai": SimulatedOpenAI,
}
_STARTS_IN = 3.0
_CHANGES = ("/api/pull", "/api/copy", "/api/delete", "/api/push")


class Machine:
    def __init__(self, plan: MachinePlan, history: History, registry: dict[str, str]):
        self.name = plan.name
        self.is_ollama = plan.kind == "ollama"
        self._history = history
        self._in_trouble = asyncio.Lock()
        self._asleep: Period | None = None
        self.can_wake = "wake" in plan.entry
        self.server = _KINDS[plan.kind](replace(plan.spec), host=plan.host)
        self.server.library.registry = registry
        self.server.watch = self._watch
        self._note_holdings()
        history.contexts.append((0, self.name, plan.spec.context))

    @property
    def builds(self) -> dict[str, str]:
        library = self.server.library
        return {name.removesuffix(":latest"): library.signature(name) for name in library.models}

    @property
    def has_models_loaded(self) -> bool:
        return not self._asleep and bool(self.server.inference.machine.runners)

    def version_of(self, model: str) -> str | None:
        return version(self.builds.get(model))

    async def sleep(self, is_unannounced: bool = False) -> None:
        """Until it is woken. Nothing answers at its address meanwhile."""
        async with self._in_trouble:
            if not self._asleep:
                if is_unannounced:  # it is a fault for as long as Corral cannot know of it
                    span = monotonic(), monotonic() + NOTICED_WITHIN
                    self._history.periods.append(Period("unplugged", self.name, *span))
                self._history.periods.append(period := Period("asleep", self.name, monotonic()))
                self._asleep = period
                running_loop().network.unplug(self.server.host)
                await self.server.kill()

    async def wake(self) -> None:
        await asyncio.sleep(_STARTS_IN)
        async with self._in_trouble:
            await self._get_up()

    async def switch_off(self) -> None:
        """As its owner would, of a machine that can be woken. It cuts what is running."""
        await self.sleep(is_unannounced=True)

    async def _get_up(self) -> None:
        if period := self._asleep:
            running_loop().network.restore(self.server.host)
            await self.server.start()
            period.end, self._asleep = monotonic(), None

    async def suffer(self, fault: str, seconds: float) -> None:
        async with self._in_trouble:
            self._history.periods.append(period := Period(fault, self.name, monotonic()))
            await self._get_up()
            await self._suffer(fault, seconds)
            period.end = monotonic()

    async def _suffer(self, fault: str, seconds: float) -> None:
        server, spec, network = self.server, self.server.spec, running_loop().network
        refusals = {
            "busy": Refusal(503, "server busy, please try again."),
            "out of memory": Refusal(500, spec.out_of_memory_message),
            "unexplained": Refusal(500, "something new"),
        }
        if fault == "slow":
            spec.tokens_per_second /= 5
            await asyncio.sleep(seconds)
            spec.tokens_per_second *= 5
        elif fault in refusals:
            server.refusal = refusals[fault]
            await asyncio.sleep(seconds)
            server.refusal = None
        elif fault == "frozen":
            network.freeze(server.host)
            await asyncio.sleep(seconds)
            network.restore(server.host)
        elif fault == "new context":  # for long enough that a probe finds it gone
            await server.kill()
            spec.context = CONTEXTS[(CONTEXTS.index(spec.context) + 2) % len(CONTEXTS)]
            self._history.contexts.append((monotonic(), self.name, spec.context))
            await asyncio.sleep(max(seconds, 12))
            await server.start()
        elif fault in ("killed", "unplugged"):
            if fault == "unplugged":
                network.unplug(server.host)
            await server.kill()
            await asyncio.sleep(seconds)
            network.restore(server.host)
            await server.start()
        else:
            await self._misbehave(fault, seconds)

    async def _misbehave(self, fault: str, seconds: float) -> None:
        """Until its owner restarts it."""

        async def hang(request: web.BaseRequest) -> None:
            if request.method == "POST":
                await asyncio.Event().wait()

        if fault == "hung":
            self.server.intercept = hang
        else:
            after = 0 if fault == "garbage" else int(seconds) % 5
            self.server.inference.sabotage = Sabotage(fault, after, times=4)
        await asyncio.sleep(seconds)
        self.server.intercept = None
        await self.server.kill()
        await self.server.start()

    @contextmanager
    def _watch(self, request: web.BaseRequest, body: dict[str, Any]) -> Iterator[None]:
        has_input = any(map(body.get, ("messages", "prompt", "input")))
        visit = Visit(
            request.headers.get("x-request-id", ""),
            self.name,
            request.path,
            str(body.get("model", "")).removesuffix(":latest"),
            body.get("keep_alive"),
            has_input and not body.get("_debug_render_only"),
            monotonic(),
        )
        self._history.visits.append(visit)
        try:
            yield
        except (asyncio.CancelledError, ConnectionError):
            visit.was_stopped = True
            raise
        finally:
            visit.end = monotonic()
            if request.path in _CHANGES:
                self._note_holdings()

    def _note_holdings(self) -> None:
        self._history.holdings.append((monotonic(), self.name, self.builds))
