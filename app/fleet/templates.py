"""Finds the models that only a newer Ollama can chat with.

From 0.30, a GGUF file with no Go template uses its own Jinja template. An older Ollama gives the
model the bare text instead, and answers with nonsense or nothing.
"""

import asyncio
from collections.abc import Iterator
from time import monotonic

from app.fleet.problems import Problem
from app.protocol.servers import OLD_OLLAMA
from app.runtime.services import Service
from app.runtime.tasks import cancel_all
from app.scheduling.pool import BackendPool
from app.scheduling.state import Runner
from app.upstream.drivers import Drivers
from app.upstream.errors import UpstreamError

_NO_TEMPLATE = "{{ .Prompt }}"
_CALL_WAITS, _TIMEOUT, _ASK_AGAIN_AFTER = 0.5, 10.0, 30.0


class Templates(Service):
    def __init__(self, pool: BackendPool, drivers: Drivers):
        self._pool = pool
        self._drivers = drivers
        self._lacks: dict[str, bool] = {}
        """By the digest on the older Ollama."""
        self._asked: dict[str, tuple[float, asyncio.Task[None]]] = {}

    async def run(self) -> None:
        while True:
            for model in [*self._pool.holders] if len(self._pool.generations) > 1 else ():
                await self.lacking(model)
            await asyncio.sleep(_ASK_AGAIN_AFTER)

    async def stop(self) -> None:
        await cancel_all(task for _, task in self._asked.values())

    async def lacking(self, model: str) -> frozenset[str]:
        """The backends that cannot use its template, where another can."""
        older, newer = self._sides(model)
        for runner in older if newer else ():
            if (digest := runner.info.digest) not in self._lacks:
                began, task = self._asked.get(digest, (-_ASK_AGAIN_AFTER, None))
                if task is None or monotonic() > began + _ASK_AGAIN_AFTER:
                    began, task = monotonic(), asyncio.create_task(self._ask(runner, newer[0]))
                    self._asked[digest] = began, task
                await asyncio.wait([task], timeout=max(began + _CALL_WAITS - monotonic(), 0))
        return frozenset(each.backend.name for each in older if self._lacks.get(each.info.digest))

    def problems(self) -> Iterator[Problem]:
        for model in self._pool.holders if any(self._lacks.values()) else ():
            for runner in (e for e in self._sides(model)[0] if self._lacks.get(e.info.digest)):
                name = runner.backend.name
                cause = f"{model} has only a Jinja template, which {name}'s Ollama cannot use"
                advice = "it answers badly, and is used only when no other can; upgrade it"
                yield Problem("template", name, f"{cause}: {advice}", model)

    def _sides(self, model: str) -> tuple[list[Runner], list[Runner]]:
        holders = self._pool.holders.get(model, ())
        up = [e for e in holders if e.backend.server.is_ollama and e.backend.health.is_reachable]
        older = [each for each in up if each.backend.server.generation == OLD_OLLAMA]
        return older, [each for each in up if each.backend.server.generation != OLD_OLLAMA]

    async def _ask(self, older: Runner, newer: Runner) -> None:
        async def template(runner: Runner) -> str:
            return await self._drivers.ollama(runner.backend).shown(runner.info.name, "template")

        digest = older.info.digest
        try:
            async with asyncio.timeout(_TIMEOUT):
                lacks = await template(older) == _NO_TEMPLATE and "{%" in await template(newer)
        except (TimeoutError, UpstreamError):
            return
        self._lacks[digest] = lacks
        del self._asked[digest]
