"""The driver for any server that speaks OpenAI's API. It translates Ollama's own routes."""

from collections.abc import Awaitable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from app.protocol import faults, routes, v1_fields
from app.protocol.codecs.base import Fields
from app.protocol.codecs.native import GenerateCodec, NativeCodec
from app.protocol.errors import ApiError
from app.protocol.faults import Fault
from app.protocol.frames import EVENT_STREAM
from app.protocol.inventory import Listing, ModelInfo
from app.protocol.names import parse_name
from app.protocol.replies import InvalidReply, error_object, error_text
from app.protocol.requests import Request
from app.protocol.routes import Kind, Route
from app.protocol.servers import ServerInfo, ServerKind
from app.protocol.translation import models, replies, requests, rerank
from app.protocol.translation.requests import Abilities, Unsupported
from app.protocol.wire import encode
from app.upstream.driver import MAX_LINE, Driver
from app.upstream.errors import OtherKind
from app.upstream.responses import JsonResponse, Response, TranslatedStream
from app.upstream.translated import native_body, read_whole, send_translated
from app.upstream.uncut import send_uncut

_NEED_THEIR_ROUTE = (
    *("tool_choice", "functions", "function_call", "conversation", "background"),
    *("n", "best_of", "echo", "audio"),
)
"""They mean something else on another route, or ask for a reply that cannot be translated."""


class OpenAIDriver(Driver):
    kind = ServerKind.OPENAI
    _listed: Sequence[models.Listed] = ()
    """As the last probe found them."""

    async def describe(self) -> ServerInfo:
        self._listed = await self._list()
        if any(each.owned_by == requests.LLAMA_CPP for each in self._listed):
            await self._check_key()
        return ServerInfo(self.kind)

    async def installed_models(self) -> Listing | None:
        url = self._backend.settings.url.url
        infos = (models.openai_model(each, url) for each in self._listed)
        return self._if_changed(self._listed, lambda: self._listing(infos))

    async def loaded_models(self) -> Listing:
        return models.as_loaded(self._backend.listed)

    async def send(self, request: Request) -> Response:
        route, info = request.route, self._model_of(request)
        if info is None or request.uses_cloud:
            raise Unsupported("is not an Ollama server, which this request needs")
        if route.kind is Kind.SHOW:
            return JsonResponse(encode(models.shown(info) if route.is_native else info.as_openai()))
        if request.unloads:
            raise Unsupported("is not an Ollama server, and cannot unload its model")
        if route in (routes.CHAT, routes.GENERATE):
            return await self._generate(request, info, {})
        if route.reranks:
            return await self._rerank(request, info)
        if route.kind is Kind.EMBED and "rerank" in self._known_purposes(info):
            raise Unsupported("runs this model as a reranker, whose vectors mean nothing")
        if route.is_native and route.kind is Kind.EMBED:
            return await self._embed(request, info)
        is_shortened = route is routes.OPENAI_EMBED and request.json().get("dimensions")
        if is_shortened and self._abilities(info).is_llama_cpp:  # which would give whole vectors
            return await send_uncut(request, self._backend.server, self.send, may_think=False)
        return await self._in_its_dialect(request, info)

    def ignored(self, request: Request) -> list[str]:
        return rerank.ignored(request.json()) if request.route.reranks else []

    def classify(self, status: int, message: str) -> Fault:
        return faults.classify_openai(status, message)

    def _abilities(self, info: ModelInfo) -> Abilities:
        return Abilities(info.served_by, info.context_length)

    def _known_purposes(self, info: ModelInfo) -> Sequence[str]:
        """Its capabilities, unless they are only a guess from its name."""
        return ()

    def _listing(self, infos: Iterable[ModelInfo]) -> Listing:
        declared = self._backend.settings.capabilities
        return {parse_name(each.name).key: models.as_declared(each, declared) for each in infos}

    async def _check_key(self) -> None:
        """llama.cpp lists its models to anyone, even if it needs a key for all else."""
        try:
            await self._get("/props", timeouts=1)
        except OtherKind as error:
            if error.needs_credentials:
                raise

    async def _in_its_dialect(self, request: Request, info: ModelInfo) -> Response:
        passed = self._prepared(request).for_model(info.served_as)
        if request.defaults:
            options = requests.sampling(request.defaults["options"], self._abilities(info))
            passed = passed.overriding({k: v for k, v in options.items() if k not in passed.json()})
        passed.headers = {"content-type": "application/json"} | passed.headers
        if (response := await self._pass_on(passed)).status not in (404, 405):
            return response
        with response:
            body = await response.read_up_to(MAX_LINE)
        if request.defaults:  # as for Ollama, where an alias's options make any dialect work
            return await self._by_another_route(request, info)
        return _error(request.route, response.status, body)

    async def _by_another_route(self, request: Request, info: ModelInfo) -> Response:
        """Fields that the translation lacks go along as they are, for the server to heed."""
        request = v1_fields.for_ollama(request, self._backend.server).asking_for_counts()
        own = {name: request.json().as_sent[name] for name in v1_fields.untranslated(request)}
        for name in filter(own.__contains__, _NEED_THEIR_ROUTE):
            raise Unsupported(f"lacks {request.route.path}, which this `{name}` needs")
        native = native_body(request, self._backend.server, may_think=False)
        return await send_translated(request, native, partial(self._generate, info=info, own=own))

    async def _rerank(self, request: Request, info: ModelInfo) -> Response:
        body = rerank.request(fields := request.json())
        if "rerank" not in (self._known_purposes(info) or ["rerank"]):
            raise Unsupported("does not run this model as a reranker")
        if not body["documents"]:
            return JsonResponse(rerank.reply(b"[]", fields))
        reply = await read_whole(response := await self._post(rerank.PATH, body, request, info))
        if response.status != 200:
            return _error(request.route, response.status, reply)
        return JsonResponse(rerank.reply(reply, fields))

    def _prepared(self, request: Request) -> Request:
        """One that is passed on in its own dialect."""
        return request.asking_for_counts()

    def _additions(self, request: Request) -> dict[str, object]:
        """To one that is translated."""
        return {}

    async def _generate(self, request: Request, info: ModelInfo, own: Fields) -> Response:
        is_chat, fields = request.route is routes.CHAT, request.json().as_sent
        codec = NativeCodec() if is_chat else GenerateCodec()
        if not fields.get("messages" if is_chat else "prompt"):
            return JsonResponse(replies.loaded(codec, request.model))
        path, body = requests.generation(fields, is_chat, self._abilities(info))
        translator = replies.StreamTranslator(request.model, monotonic())
        response = await self._post(
            path, {**body, **own, **self._additions(request)}, request, info
        )
        if response.status != 200 or response.content_type != EVENT_STREAM:
            return await _native_error(response)
        stream = TranslatedStream(response, translator, codec)
        return stream if fields.get("stream", True) else await stream.whole()

    async def _embed(self, request: Request, info: ModelInfo) -> Response:
        is_legacy, fields = request.route is not routes.EMBED, request.json().as_sent
        body, began = requests.embedding(fields, is_legacy, self._abilities(info)), monotonic()
        if not body["input"]:  # which only loads the model
            nothing = {"embedding": []} if is_legacy else {"model": request.model, "embeddings": []}
            return JsonResponse(encode(nothing))
        response = await self._post("/v1/embeddings", body, request, info)
        if response.status != 200:
            return await _native_error(response)
        vectors = await read_whole(response)
        return JsonResponse(replies.embedded(vectors, fields, is_legacy, monotonic() - began))

    def _post(
        self,
        path: str,
        body: dict[str, Any],
        request: Request | None = None,
        info: ModelInfo | None = None,
    ) -> Awaitable[Response]:
        headers = (request.headers if request else {}) | {"content-type": "application/json"}
        headers.pop("accept", None)  # which names Ollama's kind of stream
        data = encode(body | {"model": info.served_as} if info else body)
        if request:
            request.release()
        backend, connect = self._place, self._settings.current.timeouts.connect
        return self._client.request(backend, "POST", path, headers, data, connect)

    async def _list(self) -> list[models.Listed]:
        try:
            return models.read_models(await self._get("/v1/models", timeouts=1))
        except InvalidReply:
            problem = "does not list models as OpenAI does; is this the right port?"
            raise OtherKind(problem) from None


async def _native_error(response: Response) -> Response:
    with response:
        if response.status == 200:
            raise InvalidReply
        message = error_text(await response.read_up_to(MAX_LINE))
    return JsonResponse(encode({"error": message}), response.status)


def _error(route: Route, status: int, body: bytes) -> Response:
    """A web framework's own reply, as for a route that it lacks, is in no client's dialect."""
    error = error_object(body) or route.codec.error(ApiError(status, error_text(body)), "")
    return JsonResponse(encode(error), status)
