"""Probes one backend and reads what it has installed and loaded."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from secrets import token_hex
from time import monotonic

from app import __version__
from app.ollama.inventory import read_listing, read_version
from app.ollama.replies import InvalidReply
from app.scheduling.backend import Backend
from app.scheduling.scheduler import Scheduler
from app.settings import SettingsRef
from app.telemetry.logs import log
from app.upstream.client import Client
from app.upstream.errors import Silent, UpstreamError

INSTANCE = (b"x-corral-instance", token_hex(8).encode())
"""Sent with `/api/version`, so that a Corral listed as its own backend knows itself."""

_HEADERS = {"user-agent": f"corral/{__version__}"}
_MAX_REPLY = 16 * 2**20
_HINTS = {
    401: "; give its credentials in its address or its `headers`",
    403: "; if it listens on loopback behind a tunnel, give it `headers: {Host: localhost}`",
    404: "; is this Ollama's port and path?",
}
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


class HealthChecker:
    """Liveness and the two listings are read apart, since a slow listing is no sign of death."""

    def __init__(
        self, backend: Backend, scheduler: Scheduler, client: Client, settings: SettingsRef
    ):
        self.backend = backend
        self._scheduler = scheduler
        self._settings = settings
        self._client = client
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
                    await asyncio.sleep(self._settings.current.health.interval)
                    self.probe.request()
                for poller in pollers:
                    poller.cancel()
        finally:
            for each in (self.probe, self.tags, self.ps):
                each.close()

    @property
    def _has_left(self) -> bool:
        return self._scheduler.pool.backends.get(self.backend.name) is not self.backend

    async def _probe(self) -> None:
        backend, settings, began = self.backend, self._settings.current.health, monotonic()
        try:
            backend.version = await self._ask_version()
        except UpstreamError as error:
            if isinstance(error, Silent) and backend.last_response_at > began:
                return  # overloaded, but still answering requests
            if backend.health.probe_failed(settings, str(error)):
                log.warning("backend %s is down: it %s", backend.name, error)
                self._scheduler.dispatch_all(monotonic())
            if not backend.health.is_reachable:
                backend.memory.clear()  # its copies of models no longer count
            return

        backend.last_response_at = monotonic()
        if not backend.health.is_reachable:
            backend.forget()
            tags, ps = self.tags.request(), self.ps.request()
            await asyncio.wait([tags], timeout=settings.timeout)
            await asyncio.wait([ps], timeout=0.05)
        elif began - self._listed >= len(self._scheduler.pool.backends) / _LISTINGS_A_SECOND:
            self._listed = began
            self.tags.request()
            self.ps.request()
        if backend.health.probe_passed(settings, monotonic()):
            models = len(backend.runners)
            log.info(
                "backend %s is up: Ollama %a, %d models", backend.name, backend.version, models
            )
            self._scheduler.dispatch_all(monotonic())

    async def _ask_version(self) -> str:
        try:
            return read_version(await self._get("/api/version", timeouts=1))
        except InvalidReply:
            raise UpstreamError("does not answer as Ollama does; is this the right port?") from None

    async def _read_tags(self) -> None:
        problem = ""
        try:
            body = await self._get("/api/tags")
            if body != self._last_tags and not self._has_left:
                self._scheduler.pool.take_installed(self.backend, read_listing(body))
                self._last_tags = body
                self._scheduler.dispatch_all(monotonic())
        except (UpstreamError, InvalidReply) as error:
            problem = str(error) or "sent nonsense"
        if problem and problem != self._tags_problem:
            log.warning("backend %s keeps its last model list: it %s", self.backend.name, problem)
        self._tags_problem = problem

    async def _read_ps(self) -> None:
        asked = monotonic()
        with suppress(UpstreamError, InvalidReply):  # stale warmth costs speed at worst
            listing = read_listing(await self._get("/api/ps"))
            if not self._has_left:
                self.backend.take_loaded(listing, asked)

    async def _get(self, path: str, timeouts: int = _LISTING_TIMEOUTS) -> bytes:
        timeout = self._settings.current.health.timeout * timeouts
        try:
            async with asyncio.timeout(timeout):
                asking = self._client.request(
                    self.backend.settings, "GET", path, _HEADERS, b"", timeout
                )
                with await asking as response:
                    body = await response.read_up_to(_MAX_REPLY)
        except TimeoutError:
            raise Silent(f"did not answer within {timeout:g}s") from None
        if INSTANCE in response.headers:
            raise UpstreamError("is this Corral itself; list the Ollama servers (port 11434)")
        if (status := response.status) != 200:
            raise UpstreamError(f"answered {path} with status {status}{_HINTS.get(status, '')}")
        return body
