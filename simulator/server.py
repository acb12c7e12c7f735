"""One simulated Ollama server on loopback."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from ssl import SSLContext
from typing import Any, NamedTuple

from aiohttp import web

from simulator.dialects import BY_PATH, error_body
from simulator.inference import EMBEDDING_PATHS, Inference, Sabotage
from simulator.library import Library
from simulator.spec import Spec
from simulator.wire import Refusal, json_reply, read_json

Intercept = Callable[[web.BaseRequest], Awaitable[web.StreamResponse | None]]
Watch = Callable[[web.BaseRequest, dict[str, Any]], AbstractContextManager[None]]

_CHANGES = ("/api/pull", "/api/create", "/api/copy", "/api/delete", "/api/push")
_POSTED = (*BY_PATH, *EMBEDDING_PATHS, *_CHANGES, "/api/show", "/simulator/fault")


class Received(NamedTuple):
    path: str
    headers: Mapping[str, str]
    body: bytes


class SimulatedOllama:
    def __init__(self, spec: Spec, *, keeps_log: bool = False, host: str = "127.0.0.1"):
        self.spec = spec
        self.host = host
        self.library = Library(spec)
        self.inference = Inference(spec, self.library)
        self.log: list[Received] | None = [] if keeps_log else None
        """Every request but the GETs."""
        self.intercept: Intercept | None = None
        """Sees each request first, and may answer it."""
        self.watch: Watch = lambda request, body: nullcontext()
        """Is entered for as long as a POST is being served."""
        self.refusal: Refusal | None = None
        """The answer to every inference."""
        self.in_flight = self.most_in_flight = self.served = 0
        self._runner: web.ServerRunner | None = None

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.spec.port}"

    async def start(self, tls: SSLContext | None = None) -> None:
        self.inference = Inference(self.spec, self.library)
        server = web.Server(
            self._handle, handler_cancellation=True, access_log=None, auto_decompress=False
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(
            self._runner, self.host, self.spec.port, backlog=4096, ssl_context=tls
        ).start()
        self.spec.port = self._runner.addresses[0][1]

    async def kill(self) -> None:
        runner, self._runner = self._runner, None
        if runner and runner.server:
            while _is_accepting():  # noqa: ASYNC110
                await asyncio.sleep(0)
            for site in runner.sites:
                await site.stop()
            await asyncio.sleep(0)  # a connection that was just accepted has yet to be listed
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def route(self, request: web.BaseRequest) -> web.StreamResponse:
        if "/api/blobs/" in request.path:
            return await self.library.blob(request)
        is_too_old = request.path == "/v1/messages" and not self.spec.is_at_least(0, 14)
        if request.path not in _POSTED or is_too_old:
            return self._look_up(request.path)
        if request.method not in ("POST", "DELETE"):
            return web.Response(status=405, text="405 method not allowed")
        body = read_json(await request.read())
        with self.watch(request, body):
            return await self._posted(request, body)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        is_blob = "/api/blobs/" in request.path
        request._client_max_size = 0  # Ollama has no limit
        if self.log is not None and request.method != "GET":
            body = b"" if is_blob else await request.read()
            self.log.append(Received(request.path_qs, request.headers, body))
        try:
            if self.intercept and (response := await self.intercept(request)) is not None:
                return response
            return await self.route(request)
        except ConnectionError:
            return web.Response()  # the client has gone
        except Refusal as refusal:
            return json_reply(
                error_body(request.path, refusal.status, str(refusal)), refusal.status
            )

    def _look_up(self, path: str) -> web.Response:
        models = self.library.models
        if path == "/":
            return web.Response(text="Ollama is running")
        if path == "/api/version":
            return json_reply({"version": self.spec.version})
        if path == "/api/tags":
            return json_reply({"models": list(models.values())})
        if path == "/api/ps":
            loaded = [
                {key: value for key, value in models[name].items() if key != "modified_at"}
                | {
                    "expires_at": f"2099-01-01T00:00:00.{runner.uses % 1000:03}Z",
                    "size_vram": models[name]["size"] * self.spec.is_on_gpu,
                }
                | {"context_length": runner.context}
                for name, runner in self.inference.machine.runners.items()
                if name in models
            ]
            return json_reply({"models": loaded})
        if path == "/v1/models":
            return json_reply({"object": "list", "data": [*map(_openai_model, models)]})
        if path.startswith("/v1/models/"):
            self.library.find(name := path.removeprefix("/v1/models/"))
            return json_reply(_openai_model(name))
        if path == "/simulator/counts":
            loads = self.inference.machine.loads
            return json_reply({"served": self.served, "most": self.most_in_flight, "loads": loads})
        return web.Response(status=404, text="404 page not found")

    async def _posted(self, request: web.BaseRequest, body: dict[str, Any]) -> web.StreamResponse:
        path, name = request.path, body.get("model", "")
        if path == "/simulator/fault":
            self.refusal = Refusal(*body["refusal"]) if "refusal" in body else None
            self.inference.sabotage = Sabotage(*body["sabotage"]) if "sabotage" in body else None
            return web.Response()
        if path in _CHANGES:
            return await self.library.change(request, body)
        if path == "/api/show":
            name = name or body.get("name", "")
        if not name and path not in ("/api/generate", "/api/embed"):
            raise Refusal(400, "model is required")
        if path == "/api/show":
            return json_reply(self.library.show(name))

        model = self.library.find(name)
        if self.refusal:
            raise Refusal(self.refusal.status, str(self.refusal))
        self.served += 1
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if path in EMBEDDING_PATHS:
                return await self.inference.embed(path, model, body)
            return await self.inference.generate(request, model, body)
        finally:
            self.in_flight -= 1


def _is_accepting() -> bool:
    """asyncio leaks a connection whose server closes between its accept and its transport."""
    return any("_accept_connection" in repr(each.get_coro()) for each in asyncio.all_tasks())


def _openai_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 1767225600, "owned_by": "library"}
