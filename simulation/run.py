"""Plays one seed."""

import asyncio
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from time import monotonic

from simulation import requests
from simulation.client import request
from simulation.corral import ADDRESS, Corral
from simulation.history import History, Outcome, Period
from simulation.hooks import serving_hooks
from simulation.machines import Machine
from simulation.operator import Operator
from simulation.scenes import MACHINE_FAULTS, Ask, Event, Scene, draw_scenes
from simulation.setup import CLIENTS, FIRST_MINUTE, draw_setup
from simulator.virtual import loop

_LONGEST_SCENE = 3600
_HOURS_NOTICED_WITHIN = 7
"""Even if Corral is held up."""
_SETTLES_WITHIN = 700
"""A catch-up that has failed often pauses for ten minutes."""
_OWN_ROUTES = (
    "/corral/status",
    "/metrics",
    "/corral/usage?by=user",
    "/corral/quotas",
    "/corral/requests?limit=1000",
)
_IN_MEMORY = Path("/dev/shm")


def play(seed: int, requests: int, without: str = "") -> History:
    """`without` names an optimisation to turn off. All else is as the seed has it."""
    setup = draw_setup(random := Random(seed))
    scenes = draw_scenes(random, setup, requests)
    if without:
        setup.turn_off(without)
    history = History(setup)
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY if _IN_MEMORY.is_dir() else None) as folder:
        corral = Corral(setup.settings, Path(folder))
        with corral.logging_to(history):
            loop.run(_Run(corral, history).play(scenes))
    return history


class _Run:
    def __init__(self, corral: Corral, history: History):
        self._corral = corral
        self._history = history

    async def play(self, scenes: list[Scene]) -> None:
        history, registry = self._history, dict[str, str]()
        self._machines = {m.name: Machine(m, history, registry) for m in history.setup.machines}
        self._operator = Operator(self._corral, self._machines, registry, history)
        for machine in self._machines.values():
            await machine.server.start()
        self._note_hours()
        async with serving_hooks(self._machines, history):
            await self._corral.start()
            await self._operator.add_keys()
            await self._play_scenes(scenes)
            await self._settle()
            await self._let_own_work_end()
            for path in _OWN_ROUTES:
                history.at_the_end[path] = (await self._operator.send(f"GET {path}")).body
            await self._corral.stop()
        for machine in self._machines.values():
            await machine.server.kill()
        await asyncio.sleep(2)
        history.left_over = [repr(each) for each in asyncio.all_tasks() - {asyncio.current_task()}]
        history.left_over += map(repr, loop.running_loop().network.endpoints)

    def _note_hours(self) -> None:
        for machine in self._history.setup.machines:
            if machine.closed_minute is not None:
                start = monotonic() + FIRST_MINUTE + 60 * machine.closed_minute - time.time()
                self._history.periods += [
                    Period("pause", machine.name, start, start + 60 + _HOURS_NOTICED_WITHIN),
                    Period("surely paused", machine.name, start, start + 60),
                ]

    async def _play_scenes(self, scenes: list[Scene]) -> None:
        for scene in scenes:
            async with asyncio.timeout(_LONGEST_SCENE):
                await self._play_scene(scene)
            await asyncio.sleep(scene.pause)

    async def _play_scene(self, scene: Scene) -> None:
        sessions, began = defaultdict(list), monotonic()
        for ask in scene.asks:
            sessions[ask.conversation or ask.id].append(ask)
        await asyncio.gather(
            *(self._converse(asks, began) for asks in sessions.values()),
            *map(self._happen, scene.events),
        )

    async def _converse(self, asks: list[Ask], began: float) -> None:
        """One turn after another, until one fails, and so may or may not have been stored."""
        await asyncio.sleep(asks[0].at)
        earlier: list[requests.Message] = []
        for ask in asks:
            start = monotonic()
            reply = await request(
                f"127.0.2.{CLIENTS.index(ask.client) + 1}",
                ADDRESS,
                f"POST {ask.path}",
                requests.body(ask),
                self._headers(ask),
                ask.gives_up_at and began + ask.gives_up_at,
                ask.reads_after,
            )
            self._history.outcomes.append(
                outcome := Outcome(ask, earlier, start, monotonic(), reply)
            )
            if not (ask.conversation and outcome.succeeded):
                return
            said = {"user": requests.question(ask), "assistant": outcome.answer.text}
            earlier = [*earlier, *({"role": role, "content": text} for role, text in said.items())]

    def _headers(self, ask: Ask) -> dict[str, str]:
        headers = {
            "X-Request-Id": ask.id,
            "X-User": ask.id,  # so that usage shows each request's bill
            "X-Api-Key": "" if ask.extra == "no key" else self._operator.keys.get(ask.client),
            "X-Corral-Priority": "low" * ask.is_low,
            "X-Corral-Backend": ask.backend,
            "X-Corral-Conversation": ask.conversation,
            "X-Corral-Timeout": ask.deadline,
        }
        return {name: str(value) for name, value in headers.items() if value}

    async def _happen(self, event: Event) -> None:
        await asyncio.sleep(event.at)
        if event.kind == "power cut":
            await asyncio.gather(
                *(m.suffer("killed", event.seconds) for m in self._machines.values())
            )
        elif event.kind == "switch off":
            await asyncio.gather(
                *(
                    m.switch_off()
                    for m in self._machines.values()
                    if m.can_wake and m.name >= event.machine
                )
            )
        elif event.kind in (*MACHINE_FAULTS, "slow"):
            await self._machines[event.machine].suffer(event.kind, event.seconds)
        else:
            await self._operator.act(event)

    async def _let_own_work_end(self) -> None:
        """A machine that has just come up gets its `keep_loaded` models."""
        for _ in range(10):
            await asyncio.sleep(1)
            if all(each.end < monotonic() for each in self._history.visits[-10:]):
                return

    async def _settle(self) -> None:
        """Long enough to see a backend come back, and longer while one has yet to catch up."""
        await asyncio.sleep(10)
        ollamas = [each for each in self._machines.values() if each.is_ollama]
        for _ in range(_SETTLES_WITHIN // 5):
            wanted = self._history.wanted.items()
            if all(m.version_of(model) == each for m in ollamas for model, each in wanted):
                return
            await asyncio.gather(asyncio.sleep(5), *(each.wake() for each in ollamas))
