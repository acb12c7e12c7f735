"""What every workload needs: fleets, balancers in front of them, and somewhere to report."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from bench.balancers import CORRALS, Balancer, start_balancer
from simulator.processes import SimulatedFleet
from simulator.spec import Spec

T = TypeVar("T")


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
            balancers = [await stack.enter_async_context(in_front(name, specs)) for name in names]
            results = await asyncio.gather(*(work(balancer.url) for balancer in balancers))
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
