"""Wires the whole proxy together, starts and stops it, and reloads its settings."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp

from app.access.keys import Admittance, Keyring
from app.access.limits import Limiter
from app.access.users import Users
from app.boot.core import Core
from app.boot.handover import start_successor
from app.features.admission import Admission, Authorization, BodyReader
from app.features.contexts.counting import TokenCounts
from app.features.contexts.memory import ContextMemory
from app.features.contexts.truncations import Truncations
from app.features.contexts.windows import Windows
from app.features.conversations.archive import Archive
from app.features.conversations.expiry import Expiry
from app.features.conversations.snapshots import Snapshots
from app.features.conversations.sqlite import SqliteStore
from app.features.conversations.store import Store
from app.features.conversations.turns import Conversations
from app.features.expiries import Expiries
from app.features.heartbeats import Heartbeats
from app.features.history.recorder import HistoryRecorder
from app.features.history.store import HistoryStore
from app.features.own_names import OwnNames
from app.features.pipelines.pipelines import Pipelines
from app.features.pipelines.steps import Steps
from app.features.sleeping_models import SleepingModels
from app.features.sync.copier import Copier
from app.features.sync.fleet_changes import FleetChanges
from app.features.sync.intentions import Hold, Intentions
from app.features.sync.jobs import SyncJobs
from app.features.sync.keep_loaded import KeepLoaded, Stops
from app.features.sync.syncer import Syncer
from app.features.unloads import Unloads
from app.features.usage.ledger import Ledger
from app.features.usage.quotas import Quotas
from app.features.usage.stream_counts import StreamCounts
from app.fleet.blobs import Blobs
from app.fleet.changes import Changes
from app.http.admin import admin_app, maintenance_routes, monitoring_routes
from app.http.conversations import conversation_routes
from app.http.history import history_routes
from app.http.inference import Inference
from app.http.keys import key_routes
from app.http.listings import Listings
from app.http.machines import machine_routes
from app.http.models import Models
from app.http.pins import pin_routes
from app.http.proxy_app import ProxyApp, RouteHandler
from app.http.server import Server
from app.http.setups import setup_routes
from app.http.status import Status
from app.http.sync import sync_routes
from app.http.usage import usage_routes
from app.protocol.errors import ApiError
from app.protocol.routes import Kind
from app.relay.call import Link, chain
from app.runtime.services import Service, running
from app.runtime.tasks import cancel_all
from app.scheduling.health.blame import Timings
from app.scheduling.scheduler import Scheduler
from app.settings import Settings, SettingsError
from app.settings.certificates import ServerCertificate
from app.storage.sqlite import SqliteState
from app.storage.state import StateStore
from app.telemetry.logs import configure_logs, log

if TYPE_CHECKING:
    from app.cluster.replica import Replica

_NEED_RESTART = ("listen", "cluster.url", "conversations.path", "state.path")
_KEYS_OFF = (
    "keys are OFF since a reload removed the last client: anyone who can reach Corral may use it"
)


class Proxy(Service):
    def __init__(
        self, settings: Settings, load: Callable[[], Settings], timings: Timings | None = None
    ):
        self._first = settings
        self._load = load
        self._has_had_clients = bool(settings.clients)
        self._reloading = asyncio.Lock()
        self.force_stop = asyncio.Event()
        """Set it to stop waiting for accepted work."""
        self.should_stop = asyncio.Event()
        """Set by a signal, or when another process has taken over and this one's work is done."""
        scheduler = Scheduler(timings)
        self._replica = replica = _join_cluster(settings.cluster.url, scheduler)
        self._state = open_state(settings)
        confirm = replica.slots.confirm if replica else None
        self.core = core = Core(settings, scheduler, confirm, self._state)
        self._store: Store = replica.store if replica else SqliteStore(settings.conversations.file)

        self._snapshots = Snapshots(
            self._store,
            self._state,
            scheduler,
            core.drivers,
            core.settings,
            is_shared=bool(replica),
        )
        self._expiry = Expiry(self._store, core.settings)
        self._archive = Archive(self._store, self._expiry, self._snapshots, core.pool)
        self._keyring = Keyring(self._state, settings)
        self._keyring.on_change = core.queue.check_again
        self._users = Users()
        self._ledger = Ledger(self._state, self._keyring, core.settings)
        core.reporter.subscribe(self._ledger.count_request)
        hold: Hold = replica.limiter.hold if replica else nullcontext
        self._intentions = intentions = Intentions(self._state, scheduler, core.monitor, hold)
        self._blobs = Blobs(core.drivers, scheduler, core.settings)
        changes = Changes(core.drivers, scheduler, core.monitor)
        self._copier = copier = Copier(
            scheduler, core.monitor, core.drivers, self._blobs, core.settings, intentions, hold
        )
        self._changes = FleetChanges(core.pool, core.monitor, changes, copier, intentions)
        self._syncer = Syncer(core.pool, core.monitor, changes, copier, intentions, core.settings)
        self._sync_jobs = SyncJobs(self._syncer, copier)
        self._stops = replica.stops if replica else Stops()
        self._keep_loaded = KeepLoaded(scheduler, core.monitor, core.drivers, self._stops)
        steps = Steps(core.entry, core.client, core.reporter, core.buffers, core.settings)
        self._pipelines = Pipelines(steps, core.settings)
        self._history = HistoryStore(settings.state.file)
        self._recorder = HistoryRecorder(self._history, core.pool, core.settings)
        truncations, expiries = Truncations(core.catalog), Expiries(core.pool)
        for listener in (truncations, expiries, self._recorder):
            core.reporter.subscribe(listener.note)
        for source in (truncations, expiries, self._snapshots, core.memory):
            core.problems.sources.append(source.problems)
        self._services = self._list_services()
        tls = settings.tls
        self._tls = ServerCertificate(tls.cert, tls.key) if tls.cert else None
        self.app = ProxyApp(
            core.settings,
            self._handlers(),
            self._admin_app(),
            core.reporter,
            self._keyring,
            self._users,
            self._ledger.charge,
        )

    def _links(self) -> list[Link]:
        """What each client's request passes through, in order, before the core's own links."""
        core, reader = self.core, BodyReader()
        limiter = self._replica.limiter if self._replica else Limiter()
        stored = (self._store, self._expiry, self._snapshots)
        return [
            Admission(limiter, core.buffers, reader, core.settings),
            OwnNames(core.catalog, core.settings),
            Heartbeats(core.settings),
            Conversations(*stored, core.queue, core.buffers, core.settings),
            Authorization(reader, core.settings),
            Quotas(self._ledger),
            TokenCounts(core.catalog, core.drivers),
            self._pipelines,
            Windows(core.catalog),
            SleepingModels(core.catalog, core.memory),
            StreamCounts(self._ledger),
            Unloads(core.catalog, self._stops),
        ]

    def _list_services(self) -> list[Service]:
        """They start in this order, and stop in reverse."""
        return [
            self,
            self._keyring,
            self._users,
            self._ledger,
            self._recorder,
            self._intentions,
            *self.core.services,
            *([self._replica.sync] if self._replica else []),
            ContextMemory(self._state, self.core.scheduler),
            self._archive,
            self._snapshots,
            self._syncer,
            self._sync_jobs,
            self._keep_loaded,
        ]

    def _handlers(self) -> dict[Kind, RouteHandler]:
        core = self.core
        inference = Inference(chain(self._links(), core.entry))
        listings = Listings(core.pool, core.monitor, core.catalog, self._pipelines)
        models = Models(core.pool, core.monitor, self._changes, self._blobs, core.buffers)
        handlers: dict[Kind, RouteHandler] = dict.fromkeys(Kind, inference.handle)
        return handlers | {Kind.LISTING: listings.handle, Kind.MANAGE: models.handle}

    def _admin_app(self) -> ASGIApp:
        core = self.core
        status = Status(core.queue, core.problems, core.reporter, self._services)
        return admin_app(
            monitoring_routes(core.scheduler, core.catalog, status, core.metrics, core.reporter),
            maintenance_routes(self.reload, self.restart),
            machine_routes(core.pool, core.monitor, core.pauses, core.waker),
            conversation_routes(self._archive),
            usage_routes(self._state, self._ledger),
            history_routes(self._history, self._recorder),
            setup_routes(core.catalog, core.settings),
            sync_routes(self._syncer, self._sync_jobs, core.pool),
            pin_routes(core.pins, core.pool),
            key_routes(self._keyring, core.settings),
        )

    async def stop(self) -> None:
        await self._state.close()

    def add_to_status(self, status: dict[str, Any]) -> None:
        if self._has_had_clients and self._is_open(self.core.settings.current):
            status["warnings"].append(_KEYS_OFF)

    @asynccontextmanager
    async def serving(
        self, listener: socket.socket, is_successor: bool = False
    ) -> AsyncIterator[None]:
        """Leaving the block stops the proxy cleanly."""
        self._server = server = Server(self.app, self._tls.context if self._tls else None)
        self._listener = listener
        async with running([*self._services, self.app]) as self._exclusive:
            if is_successor and self._keyring.admittance(self._first) is Admittance.UNKNOWN:
                raise SettingsError(" ".join(self._keyring.problems.values()))
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                await self.app.finish(self.force_stop)
                server.should_exit = True
                await serving

    async def restart(self) -> int:
        """Returns the new process's ID. This one goes on until its answers are complete."""
        async with self._reloading:
            if self.app.is_stopping or self.app.is_replaced:
                raise ApiError(409, "this process is on its way out already")
            # The new process would clear away a copy's temporary names.
            if self._copier.running or self._sync_jobs.running:
                raise ApiError(409, "a model is being copied; try again when that is done")
            for name, backend in self.core.pool.backends.items():
                if backend.is_falling_asleep or self.core.waker.is_waking(backend):
                    raise ApiError(409, f"{name} is waking or going to sleep; try again shortly")
            await self.core.memory.save()  # the new process reads this, and today's usage
            await self._ledger.save()
            successor = await start_successor(self._first.listen.authority, self._listener)
            self.app.is_replaced = True
            self._server.stop_accepting()
            await cancel_all(self._exclusive)
        log.info("process %d has taken over; this one stops when its work is done", successor)
        self.core.spawn(self._retire())
        return successor

    async def _retire(self) -> None:
        await self.app.until_unused(lambda: self._server.has_connections)
        self.should_stop.set()

    async def reload(self) -> dict[str, list[str]]:
        """Returns the settings that have changed but need a restart, and any warnings."""
        async with self._reloading:
            try:
                settings = await asyncio.to_thread(self._load)
            except SettingsError as error:
                log.error("the old settings stay: %s", error)
                raise ApiError(400, f"the old settings stay: {error}") from None
            stale = [
                name
                for name in _NEED_RESTART
                if attrgetter(name)(settings) != attrgetter(name)(self._first)
            ]
            if self._tls and settings.tls.cert:
                self._tls.replace(settings.tls.cert, settings.tls.key)
            elif self._tls or settings.tls.cert:
                stale.append("tls")
            if settings.log != self.core.settings.current.log:
                configure_logs(settings.log)
            stored = {each.name for each in self._keyring.clients}
            warnings = settings.warnings + [
                f"client {each.name} shares its usage and records with the stored key of that name"
                for each in settings.clients
                if each.name in stored
            ]
            log_warnings(warnings)
            self._has_had_clients |= bool(settings.clients)
            if self.core.settings.current.clients and self._is_open(settings):
                log.error("%s", _KEYS_OFF)
                warnings.append(_KEYS_OFF)
            # The Host check depends on where Corral really listens.
            self.core.settings.current = settings.model_copy(update={"listen": self._first.listen})
            self.core.queue.check_again()
            await self.core.apply_settings(wait_for_dns=10)  # the old backends serve meanwhile
            await self._ledger.save()  # a new quota needs what has been spent today
        log.info("settings reloaded%s", "".join(f"; {name} needs a restart" for name in stale))
        return {"needs_restart": stale, "warnings": warnings}

    def _is_open(self, settings: Settings) -> bool:
        return self._keyring.admittance(settings) is not Admittance.CLIENTS


def log_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


def open_state(settings: Settings) -> StateStore:
    if settings.cluster.url is None:
        return SqliteState(settings.state.file)
    from app.cluster.state import ClusterState  # it needs an optional package

    return ClusterState(settings.cluster.url)


def _join_cluster(url: str | None, scheduler: Scheduler) -> "Replica | None":
    if url is None:
        return None
    from app.cluster.replica import Replica  # it needs an optional package

    return Replica(url, scheduler)
