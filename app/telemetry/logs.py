"""One line per request and per change in the fleet, as text or JSON."""

import json
import logging
import re
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache

from app.settings.schema import LogSettings
from app.telemetry.log_writer import BackgroundHandler
from app.telemetry.results import RequestResult

log = logging.getLogger("corral")

_POLLED_BY_THE_PAGE = [
    f"/corral/{each}" for each in ("status", "usage", "quotas", "keys", "timeline", "requests")
]
_POLLED = ("/healthz", "/readyz", "/metrics", *_POLLED_BY_THE_PAGE)
_needs_quotes = re.compile(r"[^!#-<>-~]").search


def configure_logs(settings: LogSettings) -> None:
    handler = BackgroundHandler()
    handler.setFormatter(_Formatter(as_json=settings.format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(settings.level.upper())


def log_requests(results: Iterable[RequestResult]) -> None:
    if not log.isEnabledFor(logging.INFO):
        return
    logs_all = log.isEnabledFor(logging.DEBUG)
    if requests := [_fields_of(each) for each in results if logs_all or not _is_poll(each)]:
        log.info("requests", extra={"requests": requests})


def _is_poll(result: RequestResult) -> bool:
    context = result.context
    return context.path in _POLLED and context.method != "POST" and result.status < 400


def _fields_of(result: RequestResult) -> dict[str, object]:
    context, phases, attempts = result.context, result.phases, result.attempts
    fields = {
        "id": context.id,
        "method": context.method,
        "path": context.path,
        "status": result.status,
        "outcome": result.outcome,
        "seconds": result.seconds,
        "address": context.address,
        "client": context.client,
        "user": context.user,
        "pipeline": context.pipeline,
        "step": context.step,
        "model": result.model,
        "backend": result.backend,
        "why": result.why,
        "queue_seconds": result.queue_seconds,
        "wake_seconds": result.wake_seconds,
        "load_seconds": phases.load,
        "reading_seconds": phases.reading,
        "writing_seconds": phases.writing,
        "retry_seconds": phases.retry,
        "first_token_seconds": result.first_token_seconds,
        "attempts": len(attempts),
        "faults": ",".join([f"{e.backend}:{e.failure[0]}" for e in attempts if e.failure][:10]),
        "context": attempts and attempts[-1].context,
        "prompt_tokens": result.prompt_tokens,
        "answer_tokens": result.answer_tokens,
        "degraded": result.degraded,
        "error": result.error,
    }
    return {name: value for name, value in fields.items() if value}


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool):
        super().__init__()
        self._line = _json_line if as_json else _text_line

    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        stamp, level = f"{stamp}.{int(record.msecs):03}Z", record.levelname.lower()
        if requests := getattr(record, "requests", None):
            return "\n".join(
                self._line(stamp, level, "step" if "step" in fields else "request", fields)
                for fields in requests
            )
        trace = f"\n{self.formatException(record.exc_info)}" if record.exc_info else ""
        return self._line(stamp, level, record.getMessage() + trace, {})


def _json_line(stamp: str, level: str, message: str, fields: Mapping[str, object]) -> str:
    rounded = {k: round(v, 3) if type(v) is float else v for k, v in fields.items()}
    return json.dumps({"time": stamp, "level": level, "message": message} | rounded)


def _text_line(stamp: str, level: str, message: str, fields: Mapping[str, object]) -> str:
    pairs = [
        f"{name}={value:.3f}" if type(value) is float else _text_field(name, value)
        for name, value in fields.items()
    ]
    return " ".join([stamp, level, message, *pairs])


@lru_cache(maxsize=512, typed=True)  # most fields repeat from line to line
def _text_field(name: str, value: object) -> str:
    if type(value) is str and _needs_quotes(value):
        return f"{name}={json.dumps(value)}"
    return f"{name}={value}"
