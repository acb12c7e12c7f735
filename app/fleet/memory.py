"""Keeps each backend's models across Corral's restarts, for when it is switched off."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from app.fleet.problems import Problem
from app.protocol.inventory import ModelInfo
from app.protocol.replies import InvalidReply
from app.protocol.servers import ServerInfo
from app.runtime.services import Service
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Runner
from app.settings import BackendSettings
from app.storage.documents import Document, Documents
from app.storage.state import StateStore
from app.upstream.drivers import Drivers
from app.upstream.errors import UpstreamError

_SAVE_EVERY, _SAVES_A_RETRY = 1.0, 30
_SHOWN_WITHIN = 5.0


class _Inventory(Document, frozen=True):
    server: ServerInfo
    models: dict[str, ModelInfo]
    rename: dict[str, str]
    """The setting that gave them their names."""
    shown: dict[str, dict[str, Any]]
    """The replies to `/api/show`, by digest. Only a backend that can be woken has them."""


class ModelMemory(Service):
    is_exclusive = True

    def __init__(self, scheduler: Scheduler, drivers: Drivers, store: StateStore | None):
        self._scheduler = scheduler
        self._drivers = drivers
        self._stored = Documents(store, "inventories", _Inventory)
        self._noted: WeakKeyDictionary[Backend, object] = WeakKeyDictionary()

    def shown(self, runner: Runner) -> dict[str, Any] | None:
        inventory = self._stored.by_name.get(runner.backend.settings.machine)
        return inventory.shown.get(runner.info.digest) if inventory else None

    def recall(self) -> None:
        for backend in self._scheduler.pool.backends.values():
            is_unknown = backend.installed is None and not backend.health.is_reachable
            if is_unknown and (known := self._known(backend.settings)):
                # As of long ago: a sign of life now would excuse the probe that is under way.
                self._scheduler.health.server_described(backend, known.server, now=0)
                self._scheduler.installed_listed(backend, known.models, monotonic())

    def problems(self) -> Iterator[Problem]:
        for name, backend in self._scheduler.pool.backends.items():
            if backend.is_asleep and backend.installed is None:
                cause = f"{name} has never been seen awake, so its models are unknown"
                yield Problem("unseen", name, f"{cause}; run `corral wake {name}` once")

    async def start(self) -> None:
        await self._stored.sync()

    async def run(self) -> None:
        for turn in count():
            await asyncio.sleep(_SAVE_EVERY)
            changed = await self.save()
            for backend in changed if turn % _SAVES_A_RETRY else self._listed():
                if backend.settings.wake and (shown := await self._ask_to_show(backend)):
                    self._note(backend, shown)

    async def stop(self) -> None:
        await self.save()

    async def save(self) -> list[Backend]:
        """Returns those that have changed, or have come up again."""
        changed = [each for each in self._listed() if self._noted.get(each) != _state(each)]
        for backend in changed:
            self._note(backend, {})
        await self._stored.save()
        return changed

    def _listed(self) -> list[Backend]:
        backends = self._scheduler.pool.backends.values()
        return [
            each for each in backends if each.health.is_reachable and each.installed is not None
        ]

    def _known(self, settings: BackendSettings) -> _Inventory | None:
        known = self._stored.by_name.get(settings.machine)
        return known if known and known.rename == settings.rename else None

    def _note(self, backend: Backend, shown: dict[str, dict[str, Any]]) -> None:
        settings, known = backend.settings, self._known(backend.settings)
        self._noted[backend] = _state(backend)
        digests = {each.digest for each in backend.listed.values()}
        shown = {d: e for d, e in (known.shown if known else {}).items() if d in digests} | shown
        if not settings.discover:  # its addresses come and go, and would pile up
            inventory = _Inventory(backend.server, backend.listed, settings.rename, shown)
            self._stored.set(settings.machine, inventory)

    async def _ask_to_show(self, backend: Backend) -> dict[str, dict[str, Any]]:
        shown: dict[str, dict[str, Any]] = {}
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHOWN_WITHIN):
                for runner in [e for e in backend.runners.values() if self.shown(e) is None]:
                    with suppress(UpstreamError, InvalidReply):
                        reply = await self._drivers.of(backend).show(runner.info.name)
                        shown[runner.info.digest] = reply | {"tensors": None}  # which is large
        return shown


def _state(backend: Backend) -> object:
    """Comparing is quick, since an unchanged listing is the same object."""
    return backend.listed, backend.server, backend.health.up_since
