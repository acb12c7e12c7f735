"""One line per request and per change in the fleet, as text or JSON."""

import json
import logging
import re
import sys
import time

from app.settings.schema import LogSettings
from app.telemetry.record import Record

log = logging.getLogger("corral")

_POLLED = ("/healthz", "/readyz", "/metrics", "/corral/status")
_is_bare = re.compile(r"[!#-<>-~]+").fullmatch


def configure_logs(settings: LogSettings) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=settings.format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(settings.level.upper())
    # Each of these is looked up for every line, and no format here shows them.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False


def log_request(record: Record) -> None:
    routine = record.path in _POLLED and record.status < 400
    level = logging.DEBUG if routine else logging.INFO
    if not log.isEnabledFor(level):
        return
    fields = {
        "id": record.id,
        "method": record.method,
        "path": record.path[:200],
        "status": record.status,
        "outcome": record.outcome,
        "seconds": round(record.seconds, 3),
        "address": record.address,
        "client": record.client,
        "model": record.model,
        "backend": record.backend,
        "why": record.why,
        "queue_seconds": round(record.queue_seconds, 3),
        "attempts": record.attempts,
        "prompt_tokens": record.prompt_tokens,
        "answer_tokens": record.answer_tokens,
        "degraded": record.degraded,
        "error": record.error[:500],
    }
    # Made by hand, since log.info() walks the stack to find its caller.
    log.handle(
        log.makeRecord(log.name, level, "", 0, "request", (), None, extra={"fields": fields})
    )


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool):
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        stamp = f"{stamp}.{int(record.msecs):03}Z"
        level, message = record.levelname.lower(), record.getMessage()
        fields = {key: value for key, value in getattr(record, "fields", {}).items() if value}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {"time": stamp, "level": level, "message": message} | fields
            return json.dumps(line | {"traceback": trace} if trace else line)
        pairs = [
            f"{key}={json.dumps(value) if type(value) is str and not _is_bare(value) else value}"
            for key, value in fields.items()
        ]
        return " ".join([stamp, level, message, *pairs]) + (trace and f"\n{trace}")
