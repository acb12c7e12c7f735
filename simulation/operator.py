"""What the operator does to a running Corral."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from simulation.checks.evidence import NOTICED_WITHIN
from simulation.client import Reply, request
from simulation.corral import ADDRESS, Corral
from simulation.history import History, Period, version
from simulation.machines import Machine
from simulation.scenes import MACHINE_FAULTS, Event
from simulation.setup import ADMIN_KEY
from simulator.library import Library
from simulator.spec import Spec
from simulator.virtual.loop import running_loop


class Operator:
    def __init__(
        self,
        corral: Corral,
        machines: dict[str, Machine],
        registry: dict[str, str],
        history: History,
    ):
        self._corral = corral
        self._machines = machines
        self._registry = registry
        self._history = history
        self._setup = history.setup
        self._one_at_a_time = asyncio.Lock()
        self._pausing = {name: asyncio.Lock() for name in machines}
        self.keys = {name: f"secret-of-{name}" for name in self._setup.clients}

    async def send(self, line: str, body: object = None) -> Reply:
        key = {"X-Api-Key": ADMIN_KEY} if self._setup.keys == "settings" else {}
        return await request("127.0.0.1", ADDRESS, line, body, key)

    async def add_keys(self) -> None:
        for name in self._setup.clients if self._setup.keys == "stored" else ():
            await self._add_key(name)

    async def act(self, event: Event) -> None:
        if event.kind == "drain":
            with self._noting("drain", event.machine):
                await self.send(f"POST /corral/backends/{event.machine}/drain")
                await asyncio.sleep(event.seconds)
                async with self._one_at_a_time:
                    await self.send(f"POST /corral/backends/{event.machine}/undrain")
        elif event.kind == "pause":
            await self._pause(self._machines[event.machine], event.seconds)
        elif event.kind == "hold up Corral":
            await self._hold_up(event.seconds)
        else:
            async with self._one_at_a_time:
                await self._act_alone(event)

    async def _pause(self, machine: Machine, seconds: float) -> None:
        """One with hours is left to them, since a resume would override those."""
        name, path = machine.name, f"/corral/backends/{machine.name}"
        if "hours" in self._history.machines[name].entry:
            return
        async with self._pausing[name]:
            with self._noting("pause", name):
                async with self._one_at_a_time:
                    await self.send(f"POST {path}/pause")
                with self._noting("surely paused", name):
                    await asyncio.sleep(seconds)
                    loaded = machine.is_ollama and machine.has_models_loaded
                    self._history.loaded_at_resume.append((monotonic(), name, loaded))
                async with self._one_at_a_time:
                    await self.send(f"POST {path}/resume")

    async def _act_alone(self, event: Event) -> None:
        match event.kind:
            case "reload":
                with self._noting("reload", ""):
                    self._corral.settings["backends"][0]["weight"] += 1
                    await self.send("POST /corral/reload")
            case "pull":
                await self._change("POST /api/pull", event.model)
            case "delete":
                with self._noting("delete", event.model):
                    await self._change("DELETE /api/delete", event.model)
                    await asyncio.sleep(event.seconds)
                    await self._change("POST /api/pull", event.model)
            case "stop":
                with self._noting("stop", event.model):
                    await self.send("POST /api/generate", {"model": event.model, "keep_alive": 0})
            case "sync":
                with self._noting("sync", ""):
                    await self.send("POST /corral/sync", {})
            case "revoke" if self._setup.keys == "stored":
                await self._revoke(event.client, event.seconds)
            case "restart" | "kill Corral":
                with self._noting(event.kind, ""):
                    await self._corral.stop() if event.kind == "restart" else self._corral.kill()
                    await self._corral.start()

    async def _change(self, line: str, model: str) -> None:
        history, ollamas = self._history, [m for m in self._machines.values() if m.is_ollama]
        before = {each.version_of(model) for each in ollamas}
        if "pull" in line:
            self._publish(f"{model}:latest")
        with self._noting("change", model):
            reply = await self.send(line, {"model": model, "stream": False})
        history.wanted.pop(model, None)
        if reply.status == 200 and reply.ending == "whole" and not self._has_unheard():
            made = {each.version_of(model) for each in ollamas} - before
            history.wanted[model] = made.pop() if "pull" in line else None
            for replaced in filter(None, before):
                history.outdated.setdefault(replaced, monotonic())

    def _publish(self, name: str) -> None:
        """A new version. Signatures are short, so it takes care that no other has the same."""
        taken = {version(e) for _, _, builds in self._history.holdings for e in builds.values()}
        library, recipe = Library(Spec([])), f"as of {monotonic()}"
        library.add(name, recipe)
        while version(library.signature(name)) in taken:
            library.add(name, recipe := f"{recipe}, again")
        self._registry[name] = recipe

    def _has_unheard(self) -> bool:
        """Corral replaces only versions that it has seen, and a kill may lose the latest."""
        history, now = self._history, monotonic()
        starts = [each.end for each in history.during(0, now, "kill Corral")]
        return any(
            history.during(start, start, *MACHINE_FAULTS, "asleep", subject=name)
            and history.during(now - NOTICED_WITHIN, now, *MACHINE_FAULTS, "asleep", subject=name)
            for start in starts[-1:]
            for name in self._machines
        )

    async def _revoke(self, client: str, seconds: float) -> None:
        with self._noting("revoking", client):
            await self.send(f"DELETE /corral/keys/{client}")
            with self._noting("revoked", client):
                await asyncio.sleep(seconds)
            await self._add_key(client)

    async def _add_key(self, name: str) -> None:
        reply = await self.send("POST /corral/keys", self._setup.clients[name])
        self.keys[name] = json.loads(reply.body)["key"]

    async def _hold_up(self, seconds: float) -> None:
        """Just as it connects to a backend, if it soon does. A random moment seldom matters."""
        loop = running_loop()
        loop.network.dialling.clear()
        await asyncio.wait([waiting := loop.create_task(loop.network.dialling.wait())], timeout=2)
        waiting.cancel()
        with self._noting("hold up Corral", ""):
            loop.hold_up(min(seconds, 6))

    @contextmanager
    def _noting(self, what: str, subject: str) -> Iterator[None]:
        self._history.periods.append(period := Period(what, subject, monotonic()))
        yield
        period.end = monotonic()
