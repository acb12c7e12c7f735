"""Keeps each embedding model to one build, since its vectors are stored and compared.

The first call for vectors pins the commonest build. Only the operator moves the pin: by changing
the model through Corral, or with `corral pin`.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic

import msgspec

from app.fleet.power.policy import may_be_woken
from app.fleet.problems import Problem
from app.protocol.errors import ApiError
from app.runtime.services import Service
from app.scheduling.demand import Constraints
from app.scheduling.policy import filters
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Runner
from app.storage.state import StateError, StateStore
from app.telemetry.logs import log

_KIND, _FORMAT = "pins", 1
_REFRESH_EVERY = 2.0
_MOVE_SHOWN_FOR = 86400.0


class _Stored(msgspec.Struct):
    format: int
    builds: frozenset[str]


class Pin:
    """Queued calls share it, and so follow it when it moves. With no builds it allows any."""

    def __init__(self, builds: frozenset[str] = frozenset()) -> None:
        self.builds = builds
        self.is_unsaved = False
        self.is_guess = False
        """The store was out of reach, or has lost it, so one that is stored meanwhile wins."""
        self.moved_at: float | None = None

    def __contains__(self, build: object) -> bool:
        return build in self.builds or not self.builds


_NO_BUILD = Pin(frozenset(["none"]))
"""For a model with no holder and no pin. It may appear while a call tries a fallback."""


class Pins(Service):
    def __init__(self, scheduler: Scheduler, store: StateStore | None):
        self._scheduler = scheduler
        self._holders = scheduler.pool.holders
        self._store = store
        self._pins: dict[str, Pin] = {}
        self._turn = asyncio.Lock()
        self._has_moved = asyncio.Event()
        scheduler.on_build_replaced(self._follow)

    async def start(self) -> None:
        await self._sync()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REFRESH_EVERY):
                    await self._has_moved.wait()
            self._has_moved.clear()
            if self._pins:
                await self._sync()

    async def stop(self) -> None:
        if any(each.is_unsaved for each in self._pins.values()):
            await self._sync()

    async def applied_to(self, wanted: Constraints) -> Constraints:
        """A call that names its backend gets that backend's vectors."""
        if wanted.backend or not (model := wanted.model):
            return wanted
        if model in self._holders:
            await self._settle(model, wanted)
        pin = self._pins.get(model)
        return wanted._replace(pin=pin if pin and pin.builds else _NO_BUILD)

    async def move(self, model: str, runners: Iterable[Runner]) -> None:
        """Raises StateError if it would not outlast a restart."""
        builds = frozenset(each.build for each in runners)
        async with self._turn:
            if self._store:
                await self._store.put(_KIND, model, _encode(builds))
            pin = self._pins.setdefault(model, Pin())
            pin.builds, pin.is_unsaved, pin.moved_at = builds, False, None
            pin.is_guess = False
        self._scheduler.wake(monotonic())

    def refusal(self, model: str) -> ApiError | None:
        """If only other builds could answer."""
        text = self._loss(model)
        return ApiError(503, text) if text else None

    def problems(self) -> Iterator[Problem]:
        for model, runners in self._holders.items():
            pin = self._pins.get(model)
            if pin and pin.moved_at and monotonic() < pin.moved_at + _MOVE_SHOWN_FOR:
                text = (
                    f"{model} was changed, and now gives other vectors; embed your documents again"
                )
                yield Problem("vectors", "", text, model)
            if pin and (text := self._loss(model) or self._waste(model, pin)):
                yield Problem("vectors", "", text, model)
            elif not pin and _would_differ(runners):
                text = f"{model} has builds whose vectors differ: {_describe(runners)}"
                yield Problem("vectors", "", f"{text}. Only one of them will be used", model)

    def _pinned(self, model: str) -> list[Runner]:
        builds = self._pins[model].builds if model in self._pins else ()
        return [each for each in self._holders.get(model, ()) if each.build in builds]

    def _loss(self, model: str) -> str:
        if not (pin := self._pins.get(model)) or any(map(_is_up, pinned := self._pinned(model))):
            return ""
        others = [e for e in self._holders.get(model, ()) if _is_up(e) and e.build not in pin]
        if not others:
            return ""
        out = " and ".join(each.backend.name for each in pinned)
        builds = " or ".join(map(_short, sorted(pin.builds)))
        return (
            f"the vectors of {model} have so far come from {builds}, "
            + (f"and {out} cannot be used now" if out else "which no backend has any more")
            + f". {_describe(others)}, whose vectors would not match those that you have stored."
            f" Bring it back, or run `corral pin {model} {others[0].backend.name}`"
            " and embed your documents again"
        )

    def _waste(self, model: str, pin: Pin) -> str:
        unused = [e for e in self._holders[model] if e.build not in pin and not e.is_stale]
        if not (unused and (used := self._pinned(model))):
            return ""
        names = " ".join(each.backend.name for each in self._holders[model])
        return (
            f"{model} has builds whose vectors may differ, so only one is used: {_describe(used)}."
            f" Not used: {_describe(unused)}. Give them the same version or, if you know that they"
            f" agree, run `corral pin {model} {names}`"
        )

    def _follow(self, runner: Runner, old_build: str) -> None:
        model = runner.model
        if (pin := self._pins.get(model)) is None or old_build not in pin.builds:
            return
        if runner in self._holders.get(model, ()):
            pin.builds = frozenset([runner.build])
        elif not self._pinned(model):  # it was deleted
            pin.builds = frozenset()
        else:
            return
        pin.is_unsaved, pin.is_guess, pin.moved_at = True, False, monotonic()
        self._has_moved.set()

    async def _settle(self, model: str, wanted: Constraints) -> None:
        # Another replica may have set or moved it.
        is_known = bool(self._pinned(model)) or await self._sync()
        pin = self._pins.setdefault(model, Pin())
        if not pin.builds and model in self._holders:
            if not is_known and len({each.build for each in self._holders[model]}) > 1:
                raise StateError(f"it says which of the builds of {model} gives its vectors")
            runners = self._scheduler.pool.candidates(wanted, monotonic()) or self._holders[model]
            ((build, _),) = Counter(each.build for each in runners).most_common(1)
            await self._choose(model, pin, frozenset([build]))

    async def _choose(self, model: str, pin: Pin, builds: frozenset[str]) -> None:
        """Of two calls or replicas that choose at once, the first wins."""
        store = self._store
        async with self._turn:
            if pin.builds:
                return
            try:
                if store and not await _put_first(store, model, builds):
                    self._take(await store.documents(_KIND))
            except StateError as error:
                log.warning("the build that gives %s's vectors was not saved: %s", model, error)
                pin.is_unsaved = pin.is_guess = True
            pin.builds = pin.builds or builds

    async def _sync(self) -> bool:
        """False if the store could not be read."""
        if self._store is None:
            return True
        async with self._turn:
            with suppress(StateError):  # which status reports
                await self._write(self._store)
            with suppress(StateError):
                self._take(await self._store.documents(_KIND))
                return True
        return False

    async def _write(self, store: StateStore) -> None:
        for model, pin in [*self._pins.items()]:
            if pin.is_unsaved:
                builds = pin.builds
                if pin.is_guess:
                    await _put_first(store, model, builds)
                else:
                    await store.put(_KIND, model, _encode(builds))
                pin.is_unsaved = pin.builds != builds

    def _take(self, documents: dict[str, str]) -> None:
        for model, pin in self._pins.items():
            if pin.builds and not pin.is_unsaved and model not in documents:  # the store lost it
                pin.is_unsaved = pin.is_guess = True
                self._has_moved.set()
        for model, document in documents.items():
            with suppress(ValueError):
                stored = msgspec.json.decode(document, type=_Stored)
                pin = self._pins.setdefault(model, Pin())
                if stored.format == _FORMAT and not pin.is_unsaved and stored.builds != pin.builds:
                    pin.builds = stored.builds
                    self._scheduler.wake(monotonic())


async def _put_first(store: StateStore, model: str, builds: frozenset[str]) -> bool:
    """Leaves a stored choice alone. False if the store must be read to learn which it holds."""
    if not (is_new := await store.put(_KIND, model, _encode(builds), only_if_new=True)):
        await store.replace(_KIND, model, _encode(frozenset()), _encode(builds))
    return is_new


def _encode(builds: frozenset[str]) -> str:
    return msgspec.json.encode(_Stored(_FORMAT, builds), order="deterministic").decode()


def _is_up(runner: Runner) -> bool:
    backend = runner.backend
    return filters.is_available(backend, Constraints(runner.model)) or may_be_woken(backend)


def _would_differ(runners: list[Runner]) -> bool:
    embeds = any("embedding" in each.info.capabilities for each in runners)
    return embeds and len({each.build for each in runners if not each.is_stale}) > 1


def _describe(runners: list[Runner]) -> str:
    return ", ".join(f"{each.backend.name} has {_short(each.build)}" for each in runners)


def _short(build: str) -> str:
    digest, _, server = build.partition(" ")
    return f"{digest[:12]} {server}"
