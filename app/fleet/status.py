"""A snapshot of the fleet, for `/corral/status` and the gauges."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from app.fleet.placement import why_out
from app.fleet.problems import ProblemLog
from app.scheduling.health.state import HealthState
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Runner


def fleet_status(
    scheduler: Scheduler,
    problem_log: ProblemLog,
    may_see: Callable[[str], bool] = bool,
    client: str | None = None,
) -> dict[str, Any]:
    now = monotonic()
    waits = [
        now - ticket.submitted
        for queue in scheduler.queues.values()
        for lane in queue.lanes.values()
        for ticket in lane.tickets
    ]
    problems = [each for each in problem_log.find() if not each.model or may_see(each.model)]
    problems = [each for each in problems if client is None or each.client in ("", client)]
    return {
        "strategy": scheduler.routing.strategy,
        "queued": scheduler.queued,
        "longest_wait_seconds": round(max(waits, default=0), 3),
        "queued_by_model": {
            model: len(queue) for model, queue in scheduler.queues.items() if may_see(model)
        },
        "backends": [
            _backend(backend, may_see, now) for backend in scheduler.pool.backends.values()
        ],
        "unavailable_models": {
            model: ", ".join(f"{each.backend.name} is {why_out(each.backend)}" for each in runners)
            for model, runners in scheduler.pool.holders.items()
            if may_see(model) and not any(map(_can_serve, runners))
        },
        "problems": [{"kind": e.kind, "backend": e.backend, "text": e.text} for e in problems],
        "warnings": [each.text for each in problems],
    }


def _can_serve(runner: Runner) -> bool:
    backend = runner.backend
    return backend.is_up_or_asleep and not backend.is_withdrawn


def _backend(backend: Backend, may_see: Callable[[str], bool], now: float) -> dict[str, Any]:
    health, settings = backend.health, backend.settings
    state = health.state(now)
    reason = "" if state is HealthState.UP else health.reason
    if state is HealthState.EJECTED:
        reason += f"; tried again in {health.ejected_until - now:.0f}s"
    elif state is HealthState.UP and health.slow_start_limit is not None:
        reason = f"is being readmitted, {health.slow_start_limit} at a time"
    return {
        "name": backend.name,
        "url": settings.url.url,
        "state": state,
        "reason": reason,
        "draining": backend.is_draining,
        "paused": backend.is_paused,
        "paused_until": None,
        "asleep": backend.is_asleep,
        "in_flight": backend.in_flight,
        "in_flight_here": len(backend.leases),
        "kind": backend.server.kind,
        "version": backend.server.version,
        "server": str(backend.server) if backend.installed is not None else "",
        "weight": settings.weight,
        "tier": settings.tier,
        "labels": sorted(settings.labels),
        "tokens": backend.answer_tokens + sum(lease.chunks_received for lease in backend.leases),
        "stale": [
            model for model, runner in backend.runners.items() if runner.is_stale and may_see(model)
        ],
        "receiving": None,
        "models": [
            _runner(runner, now) for model, runner in backend.runners.items() if may_see(model)
        ],
    }


def _runner(runner: Runner, now: float) -> dict[str, Any]:
    per_token = runner.speed.per_token.value
    return {
        "name": runner.info.name,
        "digest": runner.info.digest,
        "loaded": runner.backend.health.is_reachable and runner.model in runner.backend.loaded,
        "avoided": now < runner.penalties.avoided_until,
        "in_flight": runner.in_flight,
        "on_cpu": runner.is_on_cpu,
        "context_length": runner.context.default,
        "slots": runner.slots.count,
        "slots_source": runner.slots.source,
        "tokens_per_second": round(1 / per_token, 1) if per_token else None,
        "loads": runner.loads,
        "affinity_hits": runner.cache_hits,
    }
