"""Splits an attempt's time, by the server's own timings where it gives them."""

from app.protocol.replies import Usage
from app.scheduling.estimates import forecast
from app.scheduling.state import Lease
from app.telemetry.results import Phases

_LONGEST_OVERHEAD = 0.5
"""Ollama counts its overhead as a load. More than this is a load that Corral did not foresee."""


def phases_of(lease: Lease, usage: Usage | None, useful_until: float, now: float) -> Phases:
    """The time after `useful_until` came to nothing."""
    if useful_until <= lease.granted:
        return Phases(retry=now - lease.granted)
    total, lost, now = useful_until - lease.granted, now - useful_until, useful_until
    if usage and usage.answer_seconds:
        is_load = lease.is_cold or usage.load_seconds > _LONGEST_OVERHEAD
        load, work = usage.load_seconds * is_load, usage.prompt_seconds + usage.answer_seconds
        waited = max(total - usage.load_seconds - work, 0) if lease.probed_slot_count else 0
        return Phases(waited, load, usage.prompt_seconds, usage.answer_seconds)

    runner, demand = lease.runner, lease.demand
    spoke = lease.first_byte_at if demand.streams and lease.first_byte_at else now
    waited = (spoke if lease.queued_upstream else min(lease.started, spoke)) - lease.granted
    silent = spoke - lease.granted - waited
    load = min(usage.load_seconds, silent) if usage and lease.is_cold else 0
    if runner and lease.is_cold and not load:
        usual = forecast.per_character(runner, now) * demand.prompt.size
        load = max(silent - usual, 0) if demand.streams else min(forecast.load_time(runner), silent)
    if demand.streams or not demand.generates:
        return Phases(waited, load, silent - load, now - spoke, lost)
    return Phases(waited, load, 0, silent - load, lost)  # nothing shows where the reading ended
