"""The shared parts that every call works with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from app.fleet.catalog import Catalog
from app.fleet.monitor import Monitor
from app.relay.buffers import Buffers
from app.relay.retries import RetryBudget
from app.scheduling.runner import Lease
from app.scheduling.scheduler import Scheduler
from app.settings import SettingsRef
from app.telemetry.metrics import Metrics
from app.upstream.client import Client


@dataclass(slots=True)
class Means:
    settings: SettingsRef
    scheduler: Scheduler
    monitor: Monitor
    catalog: Catalog
    client: Client
    buffers: Buffers
    metrics: Metrics
    budget: RetryBudget = field(default_factory=RetryBudget)
    confirm: Callable[[Lease], Awaitable[bool]] | None = None
    """In a cluster, asks whether a lease is really this replica's to use."""
