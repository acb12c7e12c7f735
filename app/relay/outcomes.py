"""How an attempt ends: with a reply, with a failure, or by yielding."""

from collections.abc import Iterable
from enum import Enum, auto

from msgspec import Struct

from app.protocol.faults import NOBODYS_FAULT, Fault, lacks_route
from app.relay.call import Headers

# These describe the backend's connection or policy. Corral's own take their place.
_NOT_RELAYED = (
    b"access-control-",
    b"connection",
    b"content-length",
    b"date",
    b"keep-alive",
    b"proxy-",
    b"server",
    b"set-cookie",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
    b"vary",
    b"x-accel-",
    b"x-corral-",
    b"x-request-id",
)


KEPT_REPEATING = "kept repeating one token"


class Reply(Struct, frozen=True):
    """A whole reply, or the last frames of a stream."""

    status: int
    headers: Headers
    body: bytes


class Failure(Exception):
    """`cause` completes a sentence that begins with the backend's name."""

    def __init__(self, fault: Fault, cause: str, detail: str = "", reply: Reply | None = None):
        super().__init__(cause)
        self.fault = fault
        self.cause = cause
        self.detail = detail
        self.reply = reply
        self.was_refused = False
        """No connection could be made, so nothing was sent."""
        self.lacks_route = reply is not None and lacks_route(reply.status, detail)
        self.was_not_tried = self.lacks_route or (
            fault in NOBODYS_FAULT and fault is not Fault.CLIENT
        )
        """It costs no attempt, and the backend is not to blame."""


class Why(Enum):
    PREEMPTED = auto()
    TOO_SLOW = auto()
    """A stream moves to a faster backend."""
    PAUSED = auto()
    HEDGE_WON = auto()
    FALLBACK_DUE = auto()
    """It was waiting inside a busy Ollama when its `fallback_after` came."""


class Yielded(Exception):
    """Corral has stopped it, and nobody is to blame."""

    def __init__(self, why: Why, faster: str | None = None):
        self.why = why
        self.faster = faster
        """The backend that it moves to."""


Outcome = Reply | Failure | Yielded


def relayed_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [pair for pair in headers if not pair[0].lower().startswith(_NOT_RELAYED)]
