"""Ollama's scheduler: loads one at a time, slots in arrival order, a prompt cache in each slot."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from os.path import commonprefix

from simulator.spec import Spec

_PROMPTS_IN_RAM = 64


@dataclass(eq=False)
class Slot:
    cache: list[str] = field(default_factory=list)

    def common_prefix(self, prompt: list[str]) -> int:
        return len(commonprefix([self.cache, prompt]))  # noqa: RUF071


class Runner:
    def __init__(self, slots: int, context: int, has_ram_cache: bool):
        self._displaced: deque[Slot] = deque(maxlen=_PROMPTS_IN_RAM * has_ram_cache)
        self.context = context
        self.users = self.uses = 0
        self.idle = asyncio.Event()
        self._free = [Slot() for _ in range(slots)]
        self._turnstile = asyncio.Semaphore(slots)

    @asynccontextmanager
    async def slot(self, prompt: list[str]) -> AsyncIterator[Slot]:
        async with self._turnstile:
            slot = max(reversed(self._free[-8:]), key=lambda each: each.common_prefix(prompt))
            self._free.remove(slot)
            if self._displaced.maxlen:
                slot = self._swap_with_ram(slot, prompt)
            try:
                yield slot
            finally:
                self._free.append(slot)

    def _swap_with_ram(self, slot: Slot, prompt: list[str]) -> Slot:
        """llama-server saves a prompt that would be lost, and brings back one that fits better."""
        best = max([slot, *self._displaced], key=lambda each: each.common_prefix(prompt))
        is_sequel = 2 * best.common_prefix(prompt) >= len(best.cache)
        if is_sequel and best is slot:
            return slot
        if is_sequel:
            self._displaced.remove(best)
        if len(slot.cache) > 50:  # so that short ones cost the simulation nothing
            self._displaced.append(slot)
        return Slot(best.cache)


class Machine:
    def __init__(self, spec: Spec):
        self._spec = spec
        self._loading = asyncio.Lock()
        self.runners: dict[str, Runner] = {}
        self.loads = 0

    @asynccontextmanager
    async def runner(self, model: str, context: int) -> AsyncIterator[Runner]:
        runner = self._matching(model, context)  # these overtake a waiting load
        if runner is None:
            async with self._loading:
                runner = self._matching(model, context) or await self._load(model, context)
        runner.users += 1
        runner.idle.clear()
        try:
            yield runner
        finally:
            runner.users, runner.uses = runner.users - 1, runner.uses + 1
            if not runner.users:
                runner.idle.set()

    def _matching(self, model: str, context: int) -> Runner | None:
        runner = self.runners.get(model)
        return runner if runner and runner.context == context else None

    async def _load(self, model: str, context: int) -> Runner:
        while model in self.runners or len(self.runners) >= self._spec.max_loaded:
            idle_first = sorted(self.runners, key=lambda name: (self.runners[name].users > 0, name))
            victim = model if model in self.runners else idle_first[0]
            if self.runners[victim].users:
                await self.runners[victim].idle.wait()
            else:
                del self.runners[victim]
        await asyncio.sleep(self._spec.load_seconds)
        self.loads += 1
        runner = self.runners[model] = Runner(
            1 if "embed" in model else self._spec.slots, context, self._spec.uses_llama_server
        )
        return runner
