"""Probes one backend and reads what it has installed and loaded."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from app.protocol.replies import InvalidReply
from app.protocol.servers import ServerInfo, ServerKind
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.telemetry.logs import log
from app.telemetry.problems import Problems
from app.upstream.drivers import Drivers
from app.upstream.errors import Silent, UpstreamError

_LISTINGS_A_SECOND = 20
"""Over the whole fleet, so that a large one reads each backend's less often than it probes."""
_PROBES_BETWEEN_GUESSES = 30
"""Any server passes for an OpenAI-compatible one, Ollama too if one reply goes wrong."""


class Poller:
    """Runs one read at a time, and lets any number of callers wait for the next."""

    def __init__(self, read: Callable[[], Awaitable[None]]):
        self._read = read
        self._wanted = asyncio.Event()
        self._next: asyncio.Future[None] | None = None
        self.began = -1e9
        self.is_reading = False

    def request(self) -> asyncio.Future[None]:
        """Resolves when a read that starts after this call has ended."""
        if self._next is None:
            self._next = asyncio.get_running_loop().create_future()
            self._wanted.set()
        return self._next

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            done, self._next = self._next, None
            self.began, self.is_reading = monotonic(), True
            try:
                await self._read()
            except Exception:
                log.exception("a backend's answer could not be handled")
            finally:
                self.is_reading = False
                if done and not done.cancelled():
                    done.set_result(None)

    def close(self) -> None:
        self.request().cancel()  # nobody may wait for a read that will never start


class HealthChecker:
    """Liveness and the two listings are read apart, since a slow listing is no sign of death."""

    def __init__(
        self, backend: Backend, drivers: Drivers, scheduler: Scheduler, settings: SettingsRef
    ):
        self.backend = backend
        self._drivers = drivers
        self._driver = drivers.of(backend)
        self._kind_setting = ""
        """Under which its kind was found. Empty while that has to be done again."""
        self._probes_since_guess = 0
        self._scheduler = scheduler
        self._settings = settings
        self._listed = monotonic()
        self.tags_problems = Problems()
        """Why the last read of its installed models failed, if it did."""
        self.probe = Poller(self._probe)
        self.tags = Poller(self._read_tags)
        self.ps = Poller(self._read_ps)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                pollers = [
                    tasks.create_task(each.run()) for each in (self.probe, self.tags, self.ps)
                ]
                # Requests on a backend that has left must still be moved if it freezes.
                while self.backend in self._scheduler.pool or self.backend.leases:
                    await asyncio.sleep(self._settings.current.health.interval)
                    self.probe.request()
                for poller in pollers:
                    poller.cancel()
        finally:
            for each in (self.probe, self.tags, self.ps):
                each.close()

    async def _probe(self) -> None:
        backend, scheduler = self.backend, self._scheduler
        settings, began = self._settings.current.health, monotonic()
        try:
            server = await self._describe()
        except UpstreamError as error:
            if isinstance(error, Silent) and backend.last_response_at > began:
                return  # overloaded, but still answering requests
            if scheduler.health.probe_failed(backend, settings, str(error), monotonic()):
                log_down(backend)
            return

        has_changed = server != backend.server
        is_due = began - self._listed >= len(scheduler.pool.backends) / _LISTINGS_A_SECOND
        scheduler.health.server_described(backend, server, monotonic())
        if not backend.health.is_reachable:
            tags, ps = self.tags.request(), self.ps.request()
            await asyncio.wait([tags], timeout=settings.timeout)
            await asyncio.wait([ps], timeout=0.05)
        elif has_changed or is_due:
            self._listed = began
            self.tags.request()
            self.ps.request()
        if scheduler.health.probe_passed(backend, settings, monotonic()):
            models = len(backend.runners)
            log.info("backend %s is up: %a, %d models", backend.name, str(server), models)

    async def _describe(self) -> ServerInfo:
        """After a failure, another kind of server may have taken the port."""
        kind_setting, self._kind_setting = self._kind_setting, ""
        self._probes_since_guess += self._driver.kind is ServerKind.OPENAI
        is_due = self._probes_since_guess > _PROBES_BETWEEN_GUESSES
        if kind_setting == self.backend.settings.kind and not is_due:
            server = await self._driver.describe()
        else:
            self._probes_since_guess = 0
            self._driver, server = await self._drivers.identify(self.backend)
        self._kind_setting = self.backend.settings.kind
        return server

    async def _read_tags(self) -> None:
        try:
            if (listing := await self._driver.installed_models()) is not None:
                self._scheduler.installed_listed(self.backend, listing, monotonic())
            self.tags_problems.ended()
        except (UpstreamError, InvalidReply) as error:
            name, cause = self.backend.name, str(error) or "sent nonsense"
            self.tags_problems.met(f"backend {name} keeps its last model list: it {cause}")

    async def _read_ps(self) -> None:
        asked = monotonic()
        with suppress(UpstreamError, InvalidReply):  # stale warmth costs speed at worst
            listing = await self._driver.loaded_models()
            self._scheduler.loaded_listed(self.backend, listing, asked, monotonic())


def log_down(backend: Backend) -> None:
    if backend.is_asleep or backend.is_paused:
        log.info("backend %s is %s", backend.name, "asleep" if backend.is_asleep else "off")
    else:
        log.warning("backend %s is down: it %s", backend.name, backend.health.reason)
