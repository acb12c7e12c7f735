"""Wires the whole proxy together, starts and stops it, and reloads its settings."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp

from app.access.keys import Admittance, Keyring
from app.access.limits import Limiter
from app.access.users import Users
from app.admission import Admission, Authorization, BodyReader
from app.api.admin import admin_app, maintenance_routes, monitoring_routes
from app.api.conversations import conversation_routes
from app.api.inference import Inference
from app.api.keys import key_routes
from app.api.listings import Listings
from app.api.models import Models
from app.api.proxy_app import ProxyApp, RouteHandler
from app.api.server import Server
from app.api.status import Status
from app.api.sync import sync_routes
from app.api.usage import usage_routes
from app.conversations.archive import Archive
from app.conversations.expiry import Expiry
from app.conversations.snapshots import Snapshots
from app.conversations.sqlite import SqliteStore
from app.conversations.store import Store
from app.conversations.turns import Conversations
from app.core import Core
from app.errors import ApiError
from app.fleet.blobs import Blobs
from app.fleet.changes import Changes
from app.ollama.routes import Kind
from app.pipelines.pipelines import Pipelines
from app.pipelines.steps import Steps
from app.relay.call import Handler
from app.relay.heartbeats import Heartbeats
from app.relay.unloads import Unloads
from app.scheduling.scheduler import Scheduler, Timings
from app.settings import Settings, SettingsError
from app.settings.certificates import ServerCertificate
from app.state.sqlite import SqliteState
from app.state.store import StateStore
from app.sync.copier import Copier
from app.sync.fleet_changes import FleetChanges
from app.sync.intentions import Hold, Intentions
from app.sync.keep_loaded import KeepLoaded
from app.sync.syncer import Syncer
from app.telemetry.logs import configure_logs, log
from app.usage.ledger import Ledger
from app.usage.quotas import Quotas
from app.usage.stream_counts import StreamCounts

if TYPE_CHECKING:
    from app.cluster.replica import Replica

_NEED_RESTART = ("listen", "cluster.url", "conversations.path", "state.path")
_KEYS_OFF = (
    "keys are OFF since a reload removed the last client: anyone who can reach Corral may use it"
)


class Proxy:
    def __init__(
        self, settings: Settings, load: Callable[[], Settings], timings: Timings | None = None
    ):
        self._first = settings
        self._load = load
        self._has_had_clients = bool(settings.clients)
        self._reloading = asyncio.Lock()
        self.force_stop = asyncio.Event()
        """Set it to stop waiting for accepted work."""
        scheduler = Scheduler(timings)
        self._replica = replica = _join_cluster(settings.cluster.url, scheduler)
        self.core = core = Core(settings, scheduler, replica.slots.confirm if replica else None)
        self._store: Store = replica.store if replica else SqliteStore(settings.conversations.file)

        self._state = open_state(settings)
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
        copier = Copier(
            scheduler, core.monitor, core.drivers, self._blobs, core.settings, intentions, hold
        )
        self._changes = FleetChanges(core.pool, core.monitor, changes, copier, intentions)
        self._syncer = Syncer(core.pool, core.monitor, changes, copier, intentions, core.settings)
        unloads = Unloads(core.entry, core.catalog)
        self._keep_loaded = KeepLoaded(unloads, scheduler, core.catalog, core.monitor, core.drivers)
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

    def _handlers(self) -> dict[Kind, RouteHandler]:
        core, replica = self.core, self._replica
        # The handler chain, from its last link to its first.
        chain: Handler = StreamCounts(self._keep_loaded, self._ledger)
        steps = Steps(core.entry, core.client, core.reporter, core.buffers, core.settings)
        chain = pipelines = Pipelines(chain, steps, core.settings)
        reader = BodyReader()
        chain = Authorization(Quotas(chain, self._ledger), reader, core.settings)
        chain = Conversations(
            chain,
            self._store,
            self._expiry,
            self._snapshots,
            core.queue,
            core.buffers,
            core.settings,
        )
        chain = Heartbeats(chain, core.settings)
        chain = Admission(
            chain, replica.limiter if replica else Limiter(), core.buffers, reader, core.settings
        )

        listings = Listings(core.pool, core.monitor, core.catalog, pipelines)
        models = Models(core.pool, core.monitor, self._changes, self._blobs, core.buffers)
        handlers: dict[Kind, RouteHandler] = dict.fromkeys(Kind, Inference(chain).handle)
        return handlers | {Kind.LISTING: listings.handle, Kind.MANAGE: models.handle}

    def _admin_app(self) -> ASGIApp:
        core = self.core
        contributors = [
            core.membership.add_to_status,
            self._archive.add_to_status,
            self._add_state_to_status,
            self._users.add_to_status,
            self._syncer.add_to_status,
        ]
        contributors += [self._replica.sync.add_to_status] if self._replica else []
        status = Status(core.scheduler, core.reporter, contributors)
        return admin_app(
            monitoring_routes(core.scheduler, core.catalog, status, core.metrics, core.reporter),
            maintenance_routes(core.scheduler, self.reload),
            conversation_routes(self._archive),
            usage_routes(self._state, self._ledger),
            sync_routes(self._syncer, core.pool),
            key_routes(self._keyring, core.settings),
        )

    def _add_state_to_status(self, status: dict[str, Any]) -> None:
        if problem := self._keyring.problem or self._ledger.problem:
            status["warnings"].append(problem)
        if self._has_had_clients and self._is_open(self.core.settings.current):
            status["warnings"].append(_KEYS_OFF)

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        """Leaving the block stops the proxy cleanly."""
        server = Server(self.app, self._tls.context if self._tls else None)
        async with AsyncExitStack() as stack:
            for close in (
                self._store.close,
                self._state.close,
                self._ledger.save,
                self._keyring.save_uses,
            ):
                stack.push_async_callback(close)
            if self._replica:
                stack.push_async_callback(self._replica.sync.close)
            await self._intentions.refresh()  # before any stale model can be used
            await stack.enter_async_context(self.core.running())
            if self._replica:
                self.core.keep_running(self._replica.sync.run)
            await self._snapshots.load()
            stack.push_async_callback(self._snapshots.save_all)
            await self._keyring.read()
            await self._ledger.save()  # which reads what has been spent today
            self.core.keep_running(self._keyring.keep_reading)
            self.core.keep_running(self._ledger.keep_saving)
            self.core.keep_running(self._syncer.keep_in_step)
            self.core.keep_running(self._keep_loaded.keep_loading)
            self.core.keep_running(self._archive.keep_pruning)
            self.core.keep_running(self._snapshots.keep_tidy)
            self.core.keep_running(self.app.watch_uploads)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                await self.app.finish(self.force_stop)
                server.should_exit = True
                await serving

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
            warnings = settings.warnings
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
        log_warnings(settings)
        return {"needs_restart": stale, "warnings": warnings}

    def _is_open(self, settings: Settings) -> bool:
        return self._keyring.admittance(settings) is not Admittance.CLIENTS


def log_warnings(settings: Settings) -> None:
    for warning in settings.warnings:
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
