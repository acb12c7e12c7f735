"""What is known about one request, filled in as it goes and reported once at its end."""

from dataclasses import dataclass
from enum import StrEnum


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


@dataclass(slots=True)
class Record:
    id: str
    started: float
    method: str = ""
    path: str = ""
    address: str = ""
    client: str = "anonymous"
    status: int = 0
    outcome: Outcome | None = None
    error: str = ""
    seconds: float = 0
    is_inference: bool = False
    model: str = ""
    """Only ever a model that the fleet has, so that clients cannot mint metric labels."""
    backend: str = ""
    why: str = ""
    degraded: str = ""
    attempts: int = 0
    queue_seconds: float = 0
    first_token_seconds: float | None = None
    prompt_tokens: int = 0
    answer_tokens: int = 0
    pipeline: str = ""
    step: str = ""

    def for_step(self, step: str, now: float) -> "Record":
        record = Record(self.id, now, path=self.path, address=self.address, client=self.client)
        record.pipeline, record.step = self.model, step
        return record

    def degrade(self, how: str) -> None:
        if how and how not in self.degraded.split(", "):
            self.degraded = f"{self.degraded}, {how}" if self.degraded else how
