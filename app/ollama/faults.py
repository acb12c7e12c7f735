"""Whose fault an error reply is. Its status alone misleads, so the message decides."""

import re
from enum import Enum


class Fault(Enum):
    """The values are metric labels."""

    CLIENT = "client"
    MISSING = "missing"
    """This backend lacks the model, or is too old for the route."""
    BUSY = "busy"
    LOAD = "load"
    """This model cannot be loaded on this backend."""
    CRASH = "crash"
    """The model's runner died, perhaps because of this request."""
    UNEXPLAINED = "unexplained"
    UNREACHABLE = "unreachable"
    BROKEN = "broken"
    """The connection broke, stalled or carried nonsense."""
    FROZEN = "frozen"
    LATE = "late"
    """It ran past the time that its caller allows for one attempt."""


# Anchored, because Ollama's messages can go on to quote what the client sent.
_BY_MESSAGE = {
    Fault.CLIENT: r"option \"|invalid (format|option|json schema|image|input)|template( error)?:"
    r"|error parsing tool call|(the )?input length exceeds|failed to (process inputs|decode image)"
    r"|failed to load model vocabulary required for format|image: unknown format"
    r"|failed to create new sequence|this model (is missing data|does not support)",
    Fault.LOAD: r"model requires more|memory layout cannot|llama runner process has terminated"
    r"|timed out waiting for llama runner|unable to load model|error loading model"
    r"|model failed to load",
    Fault.CRASH: r"model runner has unexpectedly stopped|an error was encountered while running"
    r"|do (embedding|load) request|llama runner process no longer running",
    Fault.BUSY: r"server busy",
}
_PATTERNS = [(fault, re.compile(pattern, re.IGNORECASE)) for fault, pattern in _BY_MESSAGE.items()]


def classify(status: int, message: str) -> Fault:
    for fault, pattern in _PATTERNS:
        if pattern.match(message):
            return fault
    if status == 404:
        return Fault.MISSING
    if status == 429:
        return Fault.BUSY
    return Fault.CLIENT if 400 <= status < 500 or status == 501 else Fault.UNEXPLAINED
