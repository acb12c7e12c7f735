"""Gathers what happens to one request, and turns it into a result at the end."""

from collections.abc import Callable, Sequence
from time import monotonic

from msgspec.structs import replace

from app.telemetry.results import AttemptResult, Bill, Outcome, RequestContext, RequestResult

Charge = Callable[[RequestContext, Sequence[AttemptResult]], None]


class Trace:
    """Only its methods write to it, and no decision about the request is based on it."""

    __slots__ = (
        *("_attempts", "_defaults", "_fallback", "_first_token_seconds", "backend", "context"),
        *("_charge", "asked_model", "is_inference", "model", "queue_seconds", "why"),
        *("_ignored", "_wake_seconds"),
    )

    def __init__(self, context: RequestContext, charge: Charge | None = None):
        self.context = context
        self._charge = charge
        self.is_inference = False
        self.asked_model = self.model = self.backend = self.why = ""
        self.queue_seconds = self._wake_seconds = 0.0
        self._fallback = ""
        self._defaults: tuple[str, ...] = ()
        self._ignored: Sequence[str] = ()
        self._first_token_seconds: float | None = None
        self._attempts: tuple[AttemptResult, ...] = ()

    def for_step(self, step: str) -> "Trace":
        """The trace of one step of this request's pipeline."""
        context = replace(self.context, started=monotonic(), method="")
        return Trace(replace(context, pipeline=self.model, step=step), self._charge)

    @property
    def degradations(self) -> tuple[str, ...]:
        ways = (*self._defaults, self._fallback) if self._fallback else self._defaults
        return (*ways, *(f"ignored={each}" for each in self._ignored)) if self._ignored else ways

    def accepted_as_inference(self) -> None:
        self.is_inference = True

    def model_asked_for(self, name: str) -> None:
        self.asked_model = _storable(name[:200])

    def model_resolved(self, model: str) -> None:
        self.model = model

    def waited(self, seconds: float) -> None:
        self.queue_seconds += seconds

    def waited_for_wake(self, seconds: float) -> None:
        self._wake_seconds += seconds

    def routed(self, backend: str, why: str = "", fallback: str = "") -> None:
        self.backend, self.why = backend, why
        self._fallback = fallback and f"fallback={fallback}"

    def degraded(self, *ways: str) -> None:
        self._defaults = tuple(dict.fromkeys((*self._defaults, *ways)))

    def fields_ignored(self, names: Sequence[str]) -> None:
        """By the latest backend."""
        self._ignored = names

    def not_degraded(self, way: str) -> None:
        self._defaults = tuple(each for each in self._defaults if each != way)

    def answer_began(self) -> None:
        if self._first_token_seconds is None:
            self._first_token_seconds = monotonic() - self.context.started

    def attempt_ended(self, result: AttemptResult) -> None:
        self._attempts += (result,)

    def work_repeated(self, keeps_answer: bool) -> None:
        """Another backend reads the prompt again, and may answer again too. Only that is billed."""
        kept = [each.bill.answer_tokens * keeps_answer for each in self._attempts]
        self._attempts = tuple(
            replace(each, bill=Bill(0, tokens, tokens))
            for each, tokens in zip(self._attempts, kept, strict=True)
        )

    def absorb(self, part: "Trace") -> None:
        self._attempts += part._attempts
        self.degraded(*part._defaults)

    def work_discarded(self) -> None:
        """The client gets none of what has been done so far, so it is free."""
        self._attempts = tuple(replace(each, bill=Bill()) for each in self._attempts)

    def work_ended(self) -> None:
        """Its tokens count from now, however long the client takes to read the answer."""
        charge, self._charge = self._charge, None
        if charge:
            charge(self.context, self._attempts)

    def finish(self, status: int, outcome: Outcome | None = None, error: str = "") -> RequestResult:
        self.work_ended()
        return RequestResult(
            self.context,
            self.is_inference,
            status,
            outcome or Outcome.of(status),
            error and _storable(error),
            monotonic() - self.context.started,
            self.asked_model,
            self.model,
            self.backend,
            self.why,
            ", ".join(self.degradations),
            self.queue_seconds,
            self._wake_seconds,
            self._first_token_seconds,
            self._attempts,
        )


def _storable(text: str) -> str:
    """JSON can spell half of a character, which no file or reply can hold."""
    return text.encode(errors="replace").decode()
