"""The status document, whole and as one caller may see it."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from app import __version__
from app.access.callers import Caller
from app.fleet.status import fleet_status
from app.scheduling.scheduler import Scheduler
from app.telemetry.record import Record
from app.telemetry.reporter import Reporter


class Status:
    def __init__(self, scheduler: Scheduler, reporter: Reporter):
        self._scheduler = scheduler
        self._reporter = reporter
        self.contributors: list[Callable[[dict[str, Any]], None]] = []
        """Each adds its own keys or warnings."""

    def whole(self, may_see: Callable[[str], bool] = lambda model: True) -> dict[str, Any]:
        status = {"version": __version__} | fleet_status(self._scheduler, may_see)
        for contribute in self.contributors:
            contribute(status)
        return status

    def for_caller(self, caller: Caller) -> dict[str, Any]:
        is_admin = caller.is_admin
        recent = [
            _describe(record)
            for record in self._reporter.recent()
            if is_admin or _is_from(record, caller)
        ]
        return self.whole(caller.may_use) | {"admin": is_admin, "recent": recent}


def _is_from(record: Record, caller: Caller) -> bool:
    return record.client == caller.name if caller.name else record.address == caller.address


def _describe(record: Record) -> dict[str, Any]:
    shown = ("id", "path", "client", "model", "backend", "why", "status", "outcome", "attempts")
    return {name: getattr(record, name) for name in shown} | {
        "answer_tokens": record.answer_tokens,
        "seconds": round(record.seconds, 3),
        "queue_seconds": round(record.queue_seconds, 3),
        "seconds_ago": round(monotonic() - record.started - record.seconds, 1),
    }
