"""The driver for Ollama: every request that Corral makes of an Ollama server."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from dataclasses import replace
from typing import Any

import msgspec

from app.protocol import faults, routes, v1_fields
from app.protocol.changes import Change
from app.protocol.codecs.responses import ResponsesCodec
from app.protocol.codecs.responses_requests import KEEPS_NO_HISTORY
from app.protocol.faults import Fault
from app.protocol.frames import NDJSON, FrameSplitter
from app.protocol.inventory import Listing, ModelInfo, read_listing, read_version
from app.protocol.names import parse_name
from app.protocol.overflow import Overflow, plainly_fits
from app.protocol.replies import InvalidReply, read_line
from app.protocol.requests import Request, as_native, native_request
from app.protocol.resume_prompts import Rendered
from app.protocol.servers import ServerInfo, ServerKind
from app.protocol.translation.requests import Unsupported
from app.protocol.wire import encode
from app.upstream.driver import MAX_LINE, MAX_LISTING, Driver, body_of, raise_for_status
from app.upstream.errors import ErrorReply, OtherKind, UpstreamError
from app.upstream.responses import JsonResponse, Response
from app.upstream.translated import CannotThink, native_body, send_translated
from app.upstream.uncut import send_uncut


class _Rendering(msgspec.Struct):
    info: Rendered = msgspec.field(name="_debug_info")


class OllamaDriver(Driver):
    kind = ServerKind.OLLAMA

    async def describe(self) -> ServerInfo:
        try:
            version = read_version(await self._get("/api/version", timeouts=1))
        except InvalidReply:
            raise OtherKind("does not answer as Ollama does; is this the right port?") from None
        return ServerInfo(self.kind, version, is_under_v1=self.is_under_v1)

    async def installed_models(self) -> Listing | None:
        body = await self._get("/api/tags")
        return self._if_changed(body, lambda: read_listing(body))

    async def loaded_models(self) -> Listing:
        return self._renamed(read_listing(await self._get("/api/ps")))

    def send(self, request: Request) -> Awaitable[Response]:
        runner = self._backend.runners.get(parse_name(request.model).key if request.model else "")
        if request.route is routes.OPENAI_MODEL and runner and "/" in request.model:
            return _as_listed(runner.info.as_openai() | {"id": request.model})
        if runner is None or request.is_lookup:
            return self._send(request)
        if request.route.codec is ResponsesCodec and request.json().get("previous_response_id"):
            raise Unsupported(KEEPS_NO_HISTORY)
        request = v1_fields.for_ollama(request, self._backend.server)
        fits = request.may_be_cut or plainly_fits(request, runner.certain_context(request.options))
        if fits and not v1_fields.needs_translation(request):
            return self._send(request)
        return self._send_rewritten(request.asking_for_counts(), runner.build, fits)

    def ignored(self, request: Request) -> list[str]:
        return v1_fields.ignored_by_ollama(request)

    async def _send_rewritten(self, request: Request, build: str, fits: bool) -> Response:
        server, may_think = self._backend.server, build not in self._cannot_think
        try:
            if not fits:
                return await send_uncut(request, server, self._send, may_think)
            body = native_body(request, server, may_think)
            return await send_translated(request, body, self._send)
        except CannotThink:
            self._cannot_think.add(build)
        return await self._send_rewritten(request, build, fits)

    async def would_cut(self, request: Request, context: int) -> Overflow | None:
        """It sees only dropped messages, and not one long message. But it takes no slot."""
        body = as_native(request, self._backend.server)
        body["options"] |= {"num_predict": 1}  # an old server will answer instead
        body |= {"stream": False, "_debug_render_only": True}
        forms = (native_request(body | {"truncate": each}, request) for each in (False, True))
        whole, kept = [await self.render_prompt(replace(e, may_be_cut=True)) for e in forms]
        return Overflow(0, context) if whole != kept else None

    def _send(self, request: Request) -> Awaitable[Response]:
        settings = self._backend.settings
        if (most := settings.max_context) and (request.options.num_ctx or 0) > most:
            options = {**request.json().as_sent.get("options", {}), "num_ctx": most}
            request = request.overriding({"options": options})
        sets_stay = request.keep_alive is not None and not request.unloads
        if (
            sets_stay
            and settings.keep_loaded
            and parse_name(request.model).key in settings.kept_keys
        ):
            request = request.overriding({"keep_alive": -1})
        if settings.rename and (info := self._model_of(request)) and info.served_as:
            request = request.for_model(info.served_as)
        return self._pass_on(request.asking_for_counts())

    def classify(self, status: int, message: str) -> Fault:
        return faults.classify(status, message)

    async def render_prompt(self, request: Request) -> Rendered | None:
        """None from a server older than 0.11.5."""
        reply = await body_of(self.send(request), 2 * request.size + MAX_LISTING)
        try:
            return msgspec.json.decode(reply, type=_Rendering).info
        except (ValueError, RecursionError):
            return None

    async def token_limit(self, model: str) -> int | None:
        """The `num_predict` of the Modelfile, which applies when a request has none."""
        found = re.search(r"^num_predict +(\d+)", await self.shown(model, "parameters"), re.M)
        return int(found[1]) or None if found else None

    async def shown(self, model: str, field: str) -> str:
        """One text of `/api/show`. Empty if the server does not give it."""
        try:
            return str((await self.show(model))[field])
        except (ErrorReply, InvalidReply, LookupError):
            return ""

    async def keep_loaded(self, model: str) -> None:
        try:
            await self._ask(routes.GENERATE, model, MAX_LINE, keep_alive=-1)
        except ErrorReply as error:
            if error.status != 400:
                raise
            await self._ask(routes.EMBED, model, MAX_LINE, keep_alive=-1)  # it only gives vectors

    async def unload(self, model: ModelInfo) -> None:
        """Not through `send`, which would keep a `keep_loaded` model for ever."""
        body = encode({"model": model.served_as or model.name, "keep_alive": 0})
        with await self._send_once("POST", routes.GENERATE.path, {}, body) as response:
            if response.status != 404:  # it has been deleted, and will expire by itself
                await raise_for_status(response)

    async def change_models(self, change: Change) -> AsyncGenerator[dict[str, Any], None]:
        """Yields its progress lines. It ends without an error only if the change was made."""
        method = "DELETE" if change.is_delete else "POST"
        headers = {"content-type": "application/json"}
        with await self._send_once(method, change.path, headers, change.body) as response:
            await raise_for_status(response)
            if not change.reports_progress:
                return
            status = None
            async for line in _lines(response):
                status = line.get("status")
                yield line
        if status != "success":
            raise UpstreamError("stopped before it had finished")

    async def has_blob(self, path: str) -> bool:
        with await self._send_once("HEAD", path, {}, b"") as response:
            return response.status == 200

    async def upload_blob(self, path: str, body: AsyncIterator[bytes]) -> bool:
        """Returns whether the server lacked it."""
        # Ollama hangs up in mid-upload on a blob that it has, which looks like a failure.
        if await self.has_blob(path):
            return False
        try:
            with await self._send_once("POST", path, {}, body) as response:
                await raise_for_status(response)
        except UpstreamError as error:
            if isinstance(error, ErrorReply) or not await self.has_blob(path):
                raise
        return True

    def _send_once(
        self, method: str, path: str, headers: dict[str, str], body: bytes | AsyncIterator[bytes]
    ) -> Awaitable[Response]:
        backend, connect = self._place, self._settings.current.timeouts.connect
        return self._client.request(backend, method, path, headers, body, connect, only_once=True)


async def _as_listed(entry: dict[str, Any]) -> Response:
    """Ollama's own route for one model takes no name that has a slash."""
    return JsonResponse(encode(entry))


async def _lines(response: Response) -> AsyncIterator[dict[str, Any]]:
    splitter = FrameSplitter(NDJSON)
    while True:
        chunk = await response.read()
        for frame in splitter.feed(chunk) if chunk else splitter.finish():
            if frame.strip():
                yield read_line(frame)
        if len(splitter.unfinished) > MAX_LINE:
            raise UpstreamError("sent a line that does not end")
        if not chunk:
            return
