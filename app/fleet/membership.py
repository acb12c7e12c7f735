"""Which backends make up the fleet: those in the settings, and those that DNS adds."""

import asyncio
import socket
from dataclasses import replace
from time import monotonic
from typing import Any

from app.fleet.monitor import Monitor
from app.fleet.power.pauses import Pauses
from app.runtime.services import Service
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings import BackendSettings, SettingsRef
from app.telemetry.logs import log
from app.telemetry.problems import Problems

_MOST_ADDRESSES = 256


class Membership(Service):
    def __init__(
        self, scheduler: Scheduler, monitor: Monitor, pauses: Pauses, settings: SettingsRef
    ):
        self._pauses = pauses
        self._scheduler = scheduler
        self._monitor = monitor
        self._settings = settings
        self._addresses: dict[str, list[str]] = {}
        self._departed: dict[str, Backend] = {}
        self._unresolved = Problems(log_format="%s; its last known addresses stay in use")

    def apply(self) -> None:
        settings = self._settings.current
        backends = [each for listed in settings.backends for each in self._expand(listed)]
        self._departed |= self._scheduler.pool.backends
        self._scheduler.configure(backends, settings, monotonic())
        self._pauses.apply()
        self._monitor.sync_with_pool()

    def take_departed(self) -> list[str]:
        """The names of the backends that have left, once their last requests have ended."""
        names = self._scheduler.pool.backends
        left = {name: each for name, each in self._departed.items() if name not in names}
        self._departed = {name: each for name, each in left.items() if each.leases}
        return [*left.keys() - self._departed.keys()]

    async def discover(self) -> None:
        hosts = {
            backend.url.host for backend in self._settings.current.backends if backend.discover
        }
        for host in self._unresolved.keys() - hosts:
            self._unresolved.ended(host)
        await asyncio.gather(*map(self._look_up, hosts))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._settings.current.health.interval)
            await self.discover()

    def add_to_status(self, status: dict[str, Any]) -> None:
        status["warnings"] += sorted(self._unresolved.values())

    async def _look_up(self, host: str) -> None:
        try:
            addresses = await resolve(host)
        except (OSError, UnicodeError):
            self._unresolved.met(f"{host} does not resolve", host)
            return
        self._unresolved.ended(host)
        if addresses != self._addresses.get(host):
            log.info("%s resolves to %s", host, ", ".join(addresses))
            self._addresses[host] = addresses
            self.apply()

    def _expand(self, backend: BackendSettings) -> list[BackendSettings]:
        if not backend.discover:
            return [backend]
        url = backend.url
        return [
            backend.model_copy(
                update={
                    "name": f"{backend.name}@{address}",
                    "url": replace(url, host=address, tls_name=url.host if url.is_tls else None),
                    "headers": {"host": url.authority} | backend.headers,
                }
            )
            for address in self._addresses.get(url.host, ())
        ]


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = sorted({str(entry[4][0]) for entry in found})
    # A machine with both kinds of address must not count twice.
    return ([each for each in addresses if ":" not in each] or addresses)[:_MOST_ADDRESSES]
