"""The handler chain's interface: each link takes a call, and gives the answer to a sink."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from app.access.callers import Caller
from app.protocol.replies import Usage
from app.protocol.requests import Request
from app.relay.buffers import Reservation
from app.scheduling.demand import Priority
from app.scheduling.state import Lease
from app.telemetry.trace import Trace

Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json; charset=utf-8")


ChooseSlot = Callable[
    [Lease, Request, Callable[[], Usage | None]], AbstractAsyncContextManager[int | None]
]
"""Holds one of a llama.cpp server's slots for an attempt. The function gives its counts."""


class Inbound(Protocol):
    """The HTTP request that a call came in."""

    caller: Caller
    path: str

    async def read_body(self, reservation: Reservation) -> bytes: ...


@dataclass(slots=True)
class Call:
    """A request, with who wants it answered and how."""

    request: Request
    trace: Trace
    client: str = ""
    """Whom it counts against when clients take turns."""
    priority: Priority = Priority.NORMAL
    labels: frozenset[str] = frozenset()
    backend: str | None = None
    attempts: int | None = None
    """Overrides `retries.attempts`, and lets an attempt repeat on the same backend."""
    attempt_timeout: float | None = None
    first_queued_at: float | None = None
    """If it carries on work that has already had its turn in the queue, when that work began."""
    conversation: str = ""
    user: str = ""
    check_key: Callable[[], None] | None = None
    """Raises ApiError once it is revoked."""
    check_quota: Callable[[], None] | None = None
    """Raises ApiError once it is spent."""
    is_admitted: bool = False
    """It is part of a request that is under way, so the queue's limit and timeout do not apply."""
    overflow: Literal["warn", "refuse", "pass"] | None = None
    """For a prompt that fits nowhere. `pass` gives the client the backend's own refusal."""
    build: str | None = None
    """Only backends that have this build of the model."""
    choose_request: Callable[[Lease], Request] | None = None
    """For a request whose content depends on the backend that it gets."""
    choose_slot: ChooseSlot | None = None
    inbound: Inbound | None = None
    """None for the calls that Corral makes itself, which start at the relay."""


class Sink(Protocol):
    """Gets either `reply`, or `begin`, any number of `write`s and `end`.

    The last call comes after the slot has been given back, and only for a complete answer.
    """

    async def reply(self, status: int, headers: Headers, body: bytes) -> None: ...

    async def begin(self, headers: Headers) -> None: ...

    def write(self, frames: bytes) -> Awaitable[None]: ...

    async def end(self, frames: bytes) -> None: ...


class Handler(Protocol):
    def run(self, call: Call, sink: Sink) -> Awaitable[None]: ...


class Link(ABC):
    """One link of a chain. It answers a call itself, or passes it to the next."""

    next: Handler

    @abstractmethod
    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        """A link with nothing to do returns the next one's, and so costs no coroutine."""


def chain(links: Sequence[Link], last: Handler) -> Handler:
    for link in reversed(links):
        link.next, last = last, link
    return last


@dataclass(slots=True)
class Collector:
    """A sink for callers that want the whole answer."""

    status: int = 200
    headers: Headers = field(default_factory=list)
    body: bytes = b""

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self.status, self.headers, self.body = status, headers, body

    async def begin(self, headers: Headers) -> None:
        self.headers = headers

    async def write(self, frames: bytes) -> None:
        self.body += frames

    end = write


class ClientGone(Exception):
    """The client hung up or stopped reading, so there is nobody to tell."""
