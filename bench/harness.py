"""What every workload needs: fleets, balancers in front of them, and somewhere to report."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from app.boot.proxy import Proxy
from app.settings import Settings
from bench.balancers import CORRALS, Balancer, start_balancer
from simulator.processes import SimulatedFleet
from simulator.server import SimulatedOllama
from simulator.spec import Spec
from simulator.virtual.loop import VirtualLoop, running_loop

T = TypeVar("T")
SCHEDULING = (
    "burst",
    "chats",
    "models",
    "fairness",
    "agents",
    "embeddings",
    "tail",
    "behind",
    "swaps",
)
"""The workloads that only wait for simulated machines, and so can run on the virtual clock."""


class Figure(NamedTuple):
    workload: str
    subject: str
    value: float
    unit: str
    target: str
    is_met: bool | None


@dataclass
class Bench:
    seed: int
    with_peers: bool
    is_quiet: bool = False
    figures: list[Figure] = field(default_factory=list)

    def among(self, *contenders: str) -> list[str]:
        return [name for name in contenders if self.with_peers or name in (*CORRALS, "bare relay")]

    def report(
        self,
        workload: str,
        subject: str,
        value: float,
        unit: str,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        target, is_met = "", None
        if at_most:
            target, is_met = f"<= {at_most:g}", value <= at_most
        if at_least:
            target, is_met = f">= {at_least:g}", value >= at_least
        self.figures.append(Figure(workload, subject, value, unit, target, is_met))
        verdict = {None: "", True: f"  meets {target}", False: f"  MISSES {target}"}[is_met]
        if not self.is_quiet:
            print(f"{workload:28} {subject:46} {value:9.3f} {unit}{verdict}", flush=True)

    async def side_by_side(
        self,
        contenders: Sequence[str],
        specs: Sequence[Spec],
        work: Callable[[str], Awaitable[T]],
    ) -> dict[str, T]:
        """For work that mostly sleeps: each contender gets its own fleet, and all run at once."""
        names = self.among(*contenders)
        async with AsyncExitStack() as stack:
            urls = [await stack.enter_async_context(serving(name, specs)) for name in names]
            results = await asyncio.gather(*map(work, urls))
        return dict(zip(names, results, strict=True))


@asynccontextmanager
async def scratch() -> AsyncIterator[tuple[Path, AsyncExitStack]]:
    """A folder, and a stack for the processes that use it."""
    async with AsyncExitStack() as stack:
        yield Path(stack.enter_context(tempfile.TemporaryDirectory())), stack


@asynccontextmanager
async def in_front(contender: str, specs: Sequence[Spec]) -> AsyncIterator[Balancer]:
    async with scratch() as (folder, stack):
        stack.callback((fleet := SimulatedFleet(specs)).kill)
        slots = {url: spec.slots for url, spec in zip(fleet.urls, specs, strict=True)}
        stack.callback((balancer := start_balancer(contender, slots, folder)).process.kill)
        yield balancer


@asynccontextmanager
async def serving(contender: str, specs: Sequence[Spec]) -> AsyncIterator[str]:
    """Gives a URL. On the virtual clock there is only Corral, and all runs in this process."""
    if not isinstance(asyncio.get_running_loop(), VirtualLoop):
        async with in_front(contender, specs) as balancer:
            yield balancer.url
        return
    async with scratch() as (folder, stack):
        servers = [SimulatedOllama(replace(spec)) for spec in specs]
        for server in servers:
            await server.start()
            stack.push_async_callback(server.kill)
        values = {
            "backends": [each.url for each in servers],
            "routing": {"strategy": CORRALS[contender]},
        }
        files = {name: {"path": folder / f"{name}.db"} for name in ("state", "conversations")}
        settings = Settings.model_validate(values | files)
        listener: Any = running_loop().network.bind("127.0.0.1", 0)
        await stack.enter_async_context(Proxy(settings, lambda: settings).serving(listener))
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
