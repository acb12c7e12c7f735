"""The immutable facts about a request, from which logs, metrics and status are made."""

from enum import StrEnum

from msgspec import Struct

TRUNCATED = "truncated"
"""In X-Corral-Degraded: the model saw only part of the prompt."""


class Outcome(StrEnum):
    OK = "ok"
    REJECTED = "rejected"
    """The request was wrong or not allowed."""
    ERROR = "error"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    """The client left."""
    SKIPPED = "skipped"
    """A pipeline's step whose `when` was false."""

    @classmethod
    def of(cls, status: int) -> "Outcome":
        if status < 500:
            return cls.OK if status < 400 else cls.REJECTED
        return cls.TIMEOUT if status == 504 else cls.ERROR


class RequestContext(Struct, frozen=True):
    """What is known when a request, or a pipeline's step, begins."""

    id: str
    started: float
    method: str = ""
    path: str = ""
    address: str = ""
    client: str = "anonymous"
    user: str = ""
    pipeline: str = ""
    step: str = ""

    @property
    def sender(self) -> str:
        """Without keys, a client is an address."""
        return self.address if self.client == "anonymous" else self.client


class Bill(Struct, frozen=True):
    """The part of an attempt's work that its client is charged for."""

    prompt_tokens: int = 0
    answer_tokens: int = 0
    estimated_tokens: int = 0
    """How many of both no server reported."""


class Phases(Struct, frozen=True):
    """Where some time went, in seconds."""

    queue: float = 0
    load: float = 0
    reading: float = 0
    writing: float = 0
    retry: float = 0
    """On attempts that came to nothing."""


class AttemptResult(Struct, frozen=True):
    """What one backend did for a request, however the attempt ended."""

    backend: str
    model: str
    began: float
    ended: float
    prompt_tokens: int = 0
    answer_tokens: int = 0
    fault: str = ""
    """Empty unless it failed for a reason other than the request's own mistake."""
    why: str = ""
    bill: Bill = Bill()
    phases: Phases = Phases()
    context: int = 0
    """The tokens that its runner could hold, if that is known."""
    failure: tuple[str, str] | None = None
    """If it failed, whoever's fault that was: the class, and the cause in Corral's own words."""


class RequestResult(Struct, frozen=True):
    context: RequestContext
    is_inference: bool
    status: int
    outcome: Outcome
    error: str
    seconds: float
    asked_model: str
    """As the client spelled it."""
    model: str
    """Only ever a model that the fleet has, so that clients cannot mint metric labels."""
    backend: str
    why: str
    degraded: str
    queue_seconds: float
    wake_seconds: float
    """The part of that in which a machine was starting."""
    first_token_seconds: float | None
    attempts: tuple[AttemptResult, ...]

    @property
    def reason(self) -> str:
        """Why it failed, if it did."""
        if self.outcome is Outcome.CANCELLED and self.first_token_seconds is None:
            if not self.backend and self.queue_seconds > self.seconds / 2:
                return "the caller gave up while it was queued"
            who = f"backend {self.backend}" if self.backend else "the fleet"
            return f"the caller gave up before {who} had answered"
        if self.error or self.status < 400 or not self.backend:
            return self.error
        return f"backend {self.backend} refused it; its words went to the client alone"

    @property
    def was_truncated(self) -> bool:
        return TRUNCATED in self.degraded.split(", ")

    @property
    def prompt_tokens(self) -> int:
        return sum([attempt.prompt_tokens for attempt in self.attempts])

    @property
    def answer_tokens(self) -> int:
        return sum([attempt.answer_tokens for attempt in self.attempts])

    @property
    def phases(self) -> Phases:
        """Its queue includes waits inside servers. Attempts that overlap share the time."""
        queue = max(self.queue_seconds - self.wake_seconds, 0)
        inside = load = reading = writing = retry = 0.0
        for each in (attempt.phases for attempt in self.attempts):
            inside, load, retry = inside + each.queue, load + each.load, retry + each.retry
            reading, writing = reading + each.reading, writing + each.writing
        worked, room = inside + load + reading + writing + retry, self.seconds - self.queue_seconds
        share = max(room, 0) / worked if worked > max(room, 0) else 1
        return Phases(
            queue + inside * share, load * share, reading * share, writing * share, retry * share
        )
