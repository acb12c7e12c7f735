"""How an attempt ends."""

from collections.abc import Iterable
from typing import NamedTuple

from app.ollama.faults import Fault, lacks_route
from app.ollama.replies import Usage
from app.relay.call import Headers
from app.scheduling.state import Lease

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


class Reply(NamedTuple):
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
        self.lacks_route = reply is not None and lacks_route(reply.status, detail)
        self.was_not_tried = self.lacks_route or fault is Fault.UNSUPPORTED
        """It costs no attempt, and the backend is not to blame."""


class FallbackDue(Exception):
    """It was waiting inside a busy Ollama when its `fallback_after` came."""


class Displaced(Exception):
    """The scheduler has stopped it, to run it later or on a faster backend."""

    def __init__(self, is_too_slow: bool):
        self.is_too_slow = is_too_slow


class Overtaken(Exception):
    """A copy on another backend has answered first."""

    def __init__(self, reply: Reply, lease: Lease, usage: Usage):
        self.reply = reply
        self.lease = lease
        self.usage = usage


def relayed_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [pair for pair in headers if not pair[0].lower().startswith(_NOT_RELAYED)]
