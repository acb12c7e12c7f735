"""The links of the chain that decide whether a client's call may go on."""

import asyncio
from contextlib import nullcontext

from app.access.limits import Limiter, Subject
from app.ollama.requests import read_request, without_web_search
from app.ollama.routes import Kind
from app.relay.buffers import Buffers
from app.relay.call import Call, Handler, Sink
from app.settings import SettingsRef

_SLOW_TO_READ = 2**20


class Admission:
    """Applies the client's limits, and only then takes the request's body into memory."""

    def __init__(self, inner: Handler, limiter: Limiter, buffers: Buffers):
        self._inner = inner
        self._limiter = limiter
        self._buffers = buffers

    async def run(self, call: Call, sink: Sink) -> None:
        assert call.inbound
        client = call.inbound.caller.client
        if client is None or call.request.route.kind is Kind.SHOW:
            await self._receive(call, sink)
            return
        user = call.trace.context.user
        admit = self._limiter.admit
        as_user = admit(Subject(client.name, user, client.per_user)) if user else nullcontext()
        async with as_user, admit(Subject(client.name, "", client)):
            await self._receive(call, sink)

    async def _receive(self, call: Call, sink: Sink) -> None:
        assert call.inbound
        with self._buffers.reserve(is_request=True) as reservation:
            call.request.body = await call.inbound.read_body(reservation)
            await self._inner.run(call, sink)


class Authorization:
    """Checks the caller's right to the model. It follows conversations, which may supply one."""

    def __init__(self, inner: Handler, settings: SettingsRef):
        self._inner = inner
        self._settings = settings

    async def run(self, call: Call, sink: Sink) -> None:
        assert call.inbound
        caller, request = call.inbound.caller, call.request
        settings = self._settings.current
        reading = (request, call.inbound.path, settings.limits.max_body)
        is_slow = len(request.body) > _SLOW_TO_READ or "content-encoding" in request.headers
        try:
            if request.name is None and is_slow:
                await asyncio.to_thread(read_request, *reading)  # so that streams get their turns
            elif request.name is None:
                read_request(*reading)
        finally:
            call.trace.model_asked_for(request.model)  # even if it is no valid name
        if not request.is_lookup:
            caller.require_client()
        if request.key:
            caller.require_model(request.key)
        is_cloud_refused = request.uses_cloud and not settings.allow_cloud
        if is_cloud_refused and (local := without_web_search(request)):
            call.request = local
            call.trace.degraded("tool=web_search")
        await self._inner.run(call, sink)
