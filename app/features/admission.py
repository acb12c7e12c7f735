"""The links of the chain that decide whether a client's call may go on."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial

from app.access.limits import Limiter, Subject
from app.protocol.requests import Request, read_request, without_web_search
from app.protocol.routes import Kind
from app.relay.buffers import Buffers
from app.relay.call import Call, Link, Sink
from app.settings import SettingsRef
from app.settings.schema import ClientSettings

_QUICK_TO_READ = 2**16


class BodyReader:
    """Reads large bodies in a thread, one at a time, so that streams get a turn after each."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def read(self, work: Callable[[], object]) -> None:
        async with self._turn:
            await asyncio.to_thread(work)


def _is_large(request: Request) -> bool:
    return request.size > _QUICK_TO_READ or request.is_compressed


class Admission(Link):
    """Applies the client's limits, and only then takes the request's body into memory."""

    def __init__(
        self,
        limiter: Limiter,
        buffers: Buffers,
        reader: BodyReader,
        settings: SettingsRef,
    ):
        self._reader = reader
        self._settings = settings
        self._limiter = limiter
        self._buffers = buffers

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        assert call.inbound
        client = call.inbound.caller.client
        if client is None or call.request.route.kind is Kind.SHOW:
            return self._receive(call, sink)
        return self._within_limits(client, call, sink)

    async def _within_limits(self, client: ClientSettings, call: Call, sink: Sink) -> None:
        user = call.trace.context.user
        admit = self._limiter.admit
        as_user = admit(Subject(client.name, user, client.per_user)) if user else nullcontext()
        async with as_user, admit(Subject(client.name, "", client)):
            await self._receive(call, sink)

    async def _receive(self, call: Call, sink: Sink) -> None:
        assert call.inbound
        with self._buffers.reserve(is_request=True) as reservation:
            request, max_body = call.request, self._settings.current.limits.max_body
            request.received = await call.inbound.read_body(reservation)
            if request.has_json and _is_large(request):
                await self._reader.read(partial(request.json, max_body))
                if request.is_compressed:
                    reservation.grow_to(request.size + request.json().size)
            elif request.has_json:
                request.json()
            await self.next.run(call, sink)


class Authorization(Link):
    """Checks the caller's right to the model. It follows conversations, which may supply one."""

    def __init__(self, reader: BodyReader, settings: SettingsRef):
        self._reader = reader
        self._settings = settings

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        if call.request.name is None and _is_large(call.request):
            return self._run_large(call, sink)
        _read(call)
        return self._authorize(call, sink)

    async def _run_large(self, call: Call, sink: Sink) -> None:
        await self._reader.read(partial(_read, call))
        await self._authorize(call, sink)

    def _authorize(self, call: Call, sink: Sink) -> Awaitable[None]:
        assert call.inbound
        caller, request, settings = call.inbound.caller, call.request, self._settings.current
        if not request.is_lookup:
            caller.require_client()
        if caller.client:
            call.check_key = lambda: caller.require_still_known(self._settings.current)
        if request.key:
            caller.require_model(request.key)
        is_cloud_refused = request.uses_cloud and not settings.allow_cloud
        if is_cloud_refused and (local := without_web_search(request)):
            call.request = local
            call.trace.degraded("tool=web_search")
        return self.next.run(call, sink)


def _read(call: Call) -> None:
    assert call.inbound
    try:
        if call.request.name is None:
            read_request(call.request, call.inbound.path)
    finally:
        call.trace.model_asked_for(call.request.model)  # even if it is no valid name
