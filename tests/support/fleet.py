"""Simulated backends and a Corral in the test's own event loop, talking over real sockets."""

import asyncio
import json
import logging
from contextlib import AsyncExitStack
from functools import cache
from itertools import cycle
from types import SimpleNamespace

import pytest
from aiohttp import web

from app.boot.proxy import Proxy
from app.http.server import listen
from app.settings import Settings
from simulator.server import SimulatedOllama
from simulator.spec import NEW, OLD, Spec
from simulator.virtual.loop import VirtualLoop
from tests.support.client import Client
from tests.support.waiting import eventually

QUICK_PROBES = {"interval": "50ms", "timeout": "5s"}
_WITH_SHORT_PAUSES = SimpleNamespace(**vars(asyncio) | {"sleep": lambda _: asyncio.sleep(0.015)})
"""uvicorn sleeps twice for a tenth of a second as it stops, which is longer than most tests."""

each_generation = pytest.mark.parametrize("versions", [[OLD], [NEW]], ids=["old", "new"])


def _probes():
    """On the virtual clock a wait costs nothing, but each probe during it does."""
    is_virtual = isinstance(asyncio.get_running_loop(), VirtualLoop)
    return QUICK_PROBES | {"interval": "500ms"} if is_virtual else QUICK_PROBES


class Backend(SimulatedOllama):
    name = ""

    def entry(self, **settings):
        return {"name": self.name, "url": self.url} | settings

    def bodies(self, path="/api/chat"):
        return [json.loads(received.body) for received in self.log if received.path == path]

    def answer_with(self, handler, path=None):
        """Replaces the answer to POSTs, or else to one path."""

        async def intercept(request):
            chosen = request.path == path if path else request.method == "POST"
            return await handler(request) if chosen else None

        self.intercept = intercept

    def hold(self):
        """Keeps every POST waiting, before any header, until the event is set."""
        gate = asyncio.Event()

        async def wait(_):
            await gate.wait()

        self.answer_with(wait)
        return gate

    def freeze(self):
        """Accepts connections and says nothing until the event is set."""
        thaw = asyncio.Event()

        async def wait(_):
            await thaw.wait()

        self.intercept = wait
        return thaw


async def open_stream(request, content_type="application/x-ndjson"):
    response = web.StreamResponse(headers={"Content-Type": content_type})
    await response.prepare(request)
    return response


def line(text="", done=False, **fields):
    frame = {"model": "m", "message": {"role": "assistant", "content": text}, "done": done}
    return json.dumps(frame | fields, ensure_ascii=False).encode() + b"\n"


class _Proxy(Proxy):
    def _admin_app(self):
        """Building it would take a sixth of the tests' time, and many never call it."""
        build = cache(super()._admin_app)
        return lambda *request: build()(*request)


class Corral(Client):
    def __init__(self, url, proxy):
        super().__init__(url)
        self.proxy, self.core = proxy, proxy.core

    def holds_nothing(self):
        backends = self.core.pool.backends.values()
        runners = [runner for backend in backends for runner in backend.runners.values()]
        return not (
            self.core.scheduler.queued
            or self.core.scheduler.queues
            or self.core.buffers.used
            or any(backend.leases for backend in backends)
            or any(runner.leases or runner.penalties.pending_failures for runner in runners)
        )


class Fleet:
    def __init__(self, stack, versions):
        self._versions = cycle(versions)
        self._stack = stack
        self._names = iter("abcdefghijklmnopqrstuvwxyz")
        self.corrals = []

    async def backend(self, *models, host="127.0.0.1", kind=Backend, **spec):
        spec.setdefault("version", next(self._versions))
        backend = kind(Spec(list(models or ["m"]), **spec), keeps_log=True, host=host)
        backend.name = next(self._names)
        await backend.start()
        self._stack.push_async_callback(backend.kill)
        return backend

    async def other(self, server, *models, **spec):
        """`server` is a class from simulator/other_servers.py."""
        spec.setdefault("version", NEW)  # which has timings
        return await self.backend(*models, kind=type("Other", (server, Backend), {}), **spec)

    async def pair(self, *models, **spec):
        return await self.backend(*models, **spec), await self.backend(*models, **spec)

    async def corral(self, *backends, settle=True, load=None, timings=None, **values):
        entries = [each.entry() if isinstance(each, Backend) else each for each in backends]
        defaults = {"listen": "127.0.0.1:0", "backends": entries, "health": _probes()}
        settings = load() if load else Settings.model_validate(defaults | values)
        listener, proxy = listen(settings), _Proxy(settings, load or (lambda: settings), timings)
        corral = Corral(f"http://127.0.0.1:{listener.getsockname()[1]}", proxy)
        running = await self._stack.enter_async_context(AsyncExitStack())
        await running.enter_async_context(proxy.serving(listener))
        running.callback(proxy.force_stop.set)
        running.push_async_callback(corral.close)
        corral.stop = running.aclose
        if settle:
            await proxy.core.monitor.settle()
        self.corrals.append(corral)
        return corral

    def client(self, url):
        client = Client(url)
        self._stack.push_async_callback(client.close)
        return client


@pytest.fixture
def versions():
    """Of the simulated backends, in turn."""
    return [OLD]


@pytest.fixture
async def fleet(caplog, versions, monkeypatch, request):
    """Every test that uses it also shows that nothing was left held, and that no bug was hit."""
    caplog.set_level(logging.INFO, "corral")
    if not request.node.get_closest_marker("virtual"):
        monkeypatch.setattr("uvicorn.server.asyncio", _WITH_SHORT_PAUSES)
    async with AsyncExitStack() as stack:
        fleet = Fleet(stack, versions)
        yield fleet
        for corral in fleet.corrals:
            await corral.close()
            await eventually(corral.holds_nothing, timeout=10)
    records = [*caplog.get_records("call"), *caplog.records]
    bugs = [r for r in records if r.exc_info and not r.name.startswith("aiohttp.server")]
    assert not bugs
    assert not [r for r in records if r.name.startswith("uvicorn") and r.levelno >= logging.ERROR]
