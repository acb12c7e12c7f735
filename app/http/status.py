"""The status document, whole and as one caller may see it."""

from collections.abc import Callable, Sequence
from itertools import islice
from time import monotonic
from typing import Any

from app import __version__
from app.access.callers import Caller
from app.access.users import WARNINGS_BY_CLIENT
from app.fleet.placement import lacked_by
from app.fleet.problems import ProblemLog
from app.fleet.status import fleet_status
from app.relay.waiting import LeaseQueue
from app.runtime.services import Service
from app.scheduling.state import Lease
from app.telemetry.reporter import Reporter
from app.telemetry.results import RequestResult

_MOST_SHOWN = 32


class Status:
    def __init__(
        self,
        queue: LeaseQueue,
        problems: ProblemLog,
        reporter: Reporter,
        services: Sequence[Service],
    ):
        self._problems = problems
        self._queue = queue
        self._scheduler = queue.scheduler
        self._reporter = reporter
        self._services = services

    def whole(
        self, may_see: Callable[[str], bool] = lambda model: True, client: str | None = None
    ) -> dict[str, Any]:
        status: dict[str, Any] = {"version": __version__} | fleet_status(
            self._scheduler, self._problems, may_see, client
        )
        status["queued"] += self._queue.waiting_for_lock
        for service in self._services:
            service.add_to_status(status)
        by_client = status.pop(WARNINGS_BY_CLIENT, {})
        status["warnings"] += [text for name, text in by_client.items() if client in (None, name)]
        return status

    def for_caller(self, caller: Caller) -> dict[str, Any]:
        is_admin = caller.is_admin

        def is_shown(result: RequestResult) -> bool:
            return is_admin or result.context.sender == caller.sender

        status = self.whole(caller.may_use, None if is_admin else caller.sender)
        pool = self._scheduler.pool
        for entry in status["backends"]:  # not in `whole`, since it is slow on a large fleet
            entry["lacks"] = [
                *filter(caller.may_use, lacked_by(pool.backends[entry["name"]], pool))
            ]
            leases = (each for each in pool.backends[entry["name"]].leases if each.runner)
            entry["running"] = [_running(e, caller, is_admin) for e in islice(leases, _MOST_SHOWN)]
            entry["owned"] = caller.owns(entry["name"])
            if entry["receiving"] and not caller.may_use(entry["receiving"]["model"]):
                entry["receiving"] = None
        if not is_admin:
            status["syncs"] = []
        return status | {
            "client": caller.name,
            "admin": is_admin,
            "has_key": caller.has_key,
            "needs_key": caller.needs_key,
            "recent": [*map(_describe, filter(is_shown, self._reporter.recent()))],
            "failures": [
                _describe(latest) | {"count": times}
                for latest, times in self._reporter.failures()
                if is_shown(latest)
            ],
        }


def _describe(result: RequestResult) -> dict[str, Any]:
    context = result.context
    return {
        "id": context.id,
        "path": context.path,
        "client": context.client,
        "user": context.user,
        "asked_model": result.asked_model,
        "model": result.model,
        "backend": result.backend,
        "why": result.why,
        "status": result.status,
        "outcome": result.outcome,
        "reason": result.reason,
        "faults": [f"{e.backend} {e.failure[1]}" for e in result.attempts if e.failure][:10],
        "attempts": len(result.attempts),
        "answer_tokens": result.answer_tokens,
        "seconds": round(result.seconds, 3),
        "queue_seconds": round(result.queue_seconds, 3),
        "seconds_ago": round(monotonic() - context.started - result.seconds, 1),
    }


def _running(lease: Lease, caller: Caller, is_admin: bool) -> dict[str, Any]:
    demand, model = lease.demand, lease.demand.constraints.model or ""
    is_shown = is_admin or demand.client == caller.sender
    return {
        "model": model if caller.may_use(model) else None,
        "client": demand.client if is_shown else None,
        "user": demand.user if is_shown else None,
        "stage": _stage(lease),
        "seconds": round(monotonic() - lease.granted, 1),
    }


def _stage(lease: Lease) -> str:
    if lease.first_byte_at:
        return "writing"
    if lease.queued_upstream:
        return "waiting"
    return "loading" if lease.is_cold else "reading" if lease.demand.streams else "working"
