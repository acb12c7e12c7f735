"""Says in a sentence where most of a request's time went."""

from collections import Counter

from app.features.history.records import Record

_NAMED, _A_REAL_WAIT = 2, 0.5


def main_cause(record: Record, ahead: Counter[str] | None = None) -> str:
    """`ahead` counts the requests that it waited behind, by whom they are to be said to be from."""
    faults = [*dict.fromkeys(f"{e.backend} {e.cause}" for e in record.attempts if e.cause)]
    if record.error and record.queue_seconds > max(record.seconds / 2, _A_REAL_WAIT):
        return (
            f"{record.error}; it waited {_time(record.queue_seconds)} {_behind(ahead or Counter())}"
        )
    if record.outcome not in ("ok", "skipped", "cancelled"):
        return "; ".join(faults) if faults and record.status < 503 else record.error
    if record.error:
        return f"{record.error}, after {_time(record.seconds)}"
    said = ["the caller left before the end"] * (record.outcome == "cancelled")
    said += [f"its prompt was cut to fit a context{_of(record.context)}"] * record.truncated
    return "; ".join([*said, _slowest_part(record, faults, ahead or Counter())])


def _slowest_part(record: Record, faults: list[str], ahead: Counter[str]) -> str:
    parts = {
        "writing": record.writing_seconds,
        "reading": record.reading_seconds,
        "load": record.load_seconds,
        "wake": record.wake_seconds,
        "queue": record.queue_seconds,
        "retry": record.retry_seconds,
    }
    parts["other"] = record.seconds - sum(parts.values())
    longest = max(parts, key=parts.__getitem__)
    time, attempts = _time(parts[longest]), sorted(record.attempts, key=lambda each: each.seconds)
    where = attempts[-1].backend if attempts else record.backend or "the fleet"
    if longest == "other" and not record.attempts:  # a pipeline's are its steps'
        return f"its steps took {time}"
    outside = record.seconds - parts["queue"] - parts["wake"] - sum(e.seconds for e in attempts)
    if longest == "other" and outside < parts["other"] / 2:
        return f"spent {time} at {where} beyond its work, as behind other users or a slow reader"
    return {
        "writing": f"{where} took {time} to write an answer{_of(record.answer_tokens)}",
        "reading": f"{where} took {time} to read a prompt{_of(record.prompt_tokens)}",
        "load": f"{where} had to load {record.model}, which took {time}",
        "wake": f"waited {time} for {record.backend or where} to wake",
        "queue": f"waited {time} {_behind(ahead)}",
        "retry": f"lost {time} when {'; '.join(faults) or 'it was started again'}",
        "other": f"spent {time} outside any backend, as on an earlier turn or a slow connection",
    }[longest]


def _of(tokens: int | None) -> str:
    return f" of {tokens:,} tokens" if tokens else ""


def _behind(ahead: Counter[str]) -> str:
    if not (total := ahead.total()):
        return "in the queue"
    names = [name for name, _ in ahead.most_common(_NAMED)] + ["others"] * (len(ahead) > _NAMED)
    return f"behind {total:,} request{'s' * (total > 1)} from {' and '.join(names)}"


def _time(seconds: float) -> str:
    return f"{seconds:,.{0 if seconds >= 10 else 1 if seconds >= 1 else 2}f} s"
