"""Probes one backend and reads what it has installed and loaded."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from secrets import token_hex
from time import monotonic

from app.ollama.inventory import read_listing, read_version
from app.ollama.replies import GarbledReply
from app.scheduling.backend import Backend
from app.scheduling.scheduler import Scheduler
from app.settings import Live
from app.telemetry.logs import log
from app.upstream.errors import Silent, UpstreamError
from app.upstream.prober import Prober, Refused

INSTANCE_HEADER = "x-corral-instance"
INSTANCE = token_hex(8)
"""Sent with `/api/version`, so that a Corral listed as its own backend knows itself."""

_LISTINGS_A_SECOND = 20
"""Over the whole fleet, so that a large one reads each backend's less often than it probes."""
_LISTING_TIMEOUTS = 5
"""A listing may take this many probe timeouts: it reads the disk, or waits for a load."""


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


class Watch:
    """Liveness and the two listings are read apart, since a slow listing is no sign of death."""

    def __init__(self, backend: Backend, scheduler: Scheduler, live: Live):
        self.backend = backend
        self._scheduler = scheduler
        self._live = live
        self._prober = Prober()
        self._listed = monotonic()
        self._last_tags = b""
        self._tags_problem = ""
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
                while not self._has_left or self.backend.leases:
                    await asyncio.sleep(self._live.settings.health.interval)
                    self.probe.request()
                for poller in pollers:
                    poller.cancel()
        finally:
            for each in (self.probe, self.tags, self.ps):
                each.close()
            await self._prober.close()

    @property
    def _has_left(self) -> bool:
        return self._scheduler.roster.backends.get(self.backend.name) is not self.backend

    async def _probe(self) -> None:
        backend, settings, began = self.backend, self._live.settings.health, monotonic()
        try:
            backend.version = await self._ask_version()
        except UpstreamError as error:
            if isinstance(error, Silent) and backend.last_heard > began:
                return  # overloaded, but still answering requests
            if backend.health.probe_failed(settings, str(error)):
                log.warning("backend %s is down: it %s", backend.name, error)
                self._scheduler.reconsider(monotonic())
            if not backend.health.is_reachable:
                backend.memory.clear()  # its copies of models no longer count
            return

        backend.last_heard = monotonic()
        if not backend.health.is_reachable:
            backend.forget()
            tags, ps = self.tags.request(), self.ps.request()
            await asyncio.wait([tags], timeout=settings.timeout)
            await asyncio.wait([ps], timeout=0.05)
        elif began - self._listed >= len(self._scheduler.roster.backends) / _LISTINGS_A_SECOND:
            self._listed = began
            self.tags.request()
            self.ps.request()
        if backend.health.probe_passed(settings, monotonic()):
            models = len(backend.runners)
            log.info(
                "backend %s is up: Ollama %a, %d models", backend.name, backend.version, models
            )
            self._scheduler.reconsider(monotonic())

    async def _ask_version(self) -> str:
        itself = UpstreamError("is this Corral itself; list the Ollama servers (port 11434)")
        timeout = self._live.settings.health.timeout
        try:
            body, headers = await self._prober.get(self.backend.settings, "/api/version", timeout)
            if headers.get(INSTANCE_HEADER) == INSTANCE:
                raise itself
            return read_version(body)
        except Refused as refusal:
            if refusal.headers.get(INSTANCE_HEADER) == INSTANCE:
                raise itself from None
            raise
        except GarbledReply:
            raise UpstreamError("does not answer as Ollama does; is this the right port?") from None

    async def _read_tags(self) -> None:
        problem = ""
        try:
            body = await self._get("/api/tags")
            if body != self._last_tags and not self._has_left:
                self._scheduler.roster.take_installed(self.backend, read_listing(body))
                self._last_tags = body
                self._scheduler.reconsider(monotonic())
        except (UpstreamError, GarbledReply) as error:
            problem = str(error) or "sent nonsense"
        if problem and problem != self._tags_problem:
            log.warning("backend %s keeps its last model list: it %s", self.backend.name, problem)
        self._tags_problem = problem

    async def _read_ps(self) -> None:
        asked = monotonic()
        with suppress(UpstreamError, GarbledReply):  # stale warmth costs speed at worst
            listing = read_listing(await self._get("/api/ps"))
            if not self._has_left:
                self.backend.take_loaded(listing, asked)

    async def _get(self, path: str) -> bytes:
        timeout = self._live.settings.health.timeout * _LISTING_TIMEOUTS
        return (await self._prober.get(self.backend.settings, path, timeout))[0]
