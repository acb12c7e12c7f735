"""One request's stored facts. None of them is text from a prompt or an answer."""

from msgspec import Struct

from app.telemetry.results import AttemptResult, RequestResult

_MOST_ATTEMPTS = 20
"""A split call has one for each piece. Those that failed are kept first."""


class Attempt(Struct, omit_defaults=True):
    backend: str
    seconds: float
    why: str = ""
    fault: str | None = None
    cause: str | None = None


class Record(Struct, array_like=True):
    """The order of its fields is part of the stored format. New ones go last, with a default."""

    id: str
    time: float
    client: str
    user: str
    model: str
    backend: str
    status: int
    outcome: str
    seconds: float
    queue_seconds: float = 0
    wake_seconds: float = 0
    load_seconds: float = 0
    reading_seconds: float = 0
    writing_seconds: float = 0
    retry_seconds: float = 0
    first_token_seconds: float | None = None
    path: str = ""
    step: str = ""
    error: str = ""
    degraded: str = ""
    truncated: bool = False
    context: int | None = None
    prompt_tokens: int = 0
    answer_tokens: int = 0
    attempts: list[Attempt] = []


def record_of(result: RequestResult, clock_offset: float) -> Record:
    context, phases, attempts = result.context, result.phases, result.attempts
    return Record(
        context.id,
        context.started + clock_offset,
        context.sender,
        context.user,
        result.model or result.asked_model,
        result.backend,
        result.status,
        result.outcome,
        result.seconds,
        phases.queue,
        result.wake_seconds,
        phases.load,
        phases.reading,
        phases.writing,
        phases.retry,
        result.first_token_seconds,
        context.path,
        context.step,
        result.reason,
        result.degraded,
        bool(result.degraded) and result.was_truncated,
        (attempts[-1].context or None) if attempts else None,
        result.prompt_tokens,
        result.answer_tokens,
        [*map(_attempt, attempts if len(attempts) <= _MOST_ATTEMPTS else _telling(attempts))],
    )


def _attempt(each: AttemptResult) -> Attempt:
    return Attempt(each.backend, each.ended - each.began, each.why, *each.failure or ())


def _telling(attempts: tuple[AttemptResult, ...]) -> list[AttemptResult]:
    kept = sorted(attempts, key=lambda each: not each.failure)[:_MOST_ATTEMPTS]
    return sorted(kept, key=lambda each: each.began)
