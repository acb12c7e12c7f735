"""A client's request, read once for all that routing needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, quote

from app.protocol import routes
from app.protocol.bodies import JsonBody, fold
from app.protocol.codecs.base import TextCodec
from app.protocol.content import decompress, form_field
from app.protocol.errors import ApiError
from app.protocol.inventory import is_at_least
from app.protocol.names import ModelName, Source, is_cloud, parse_name
from app.protocol.prompts import Prompt, fingerprint, text_size
from app.protocol.routes import Kind, Route
from app.protocol.servers import ServerInfo

_RELOADING_OPTIONS = (
    "num_batch",
    "num_thread",
    "use_mmap",
    "num_gpu",
    "main_gpu",
    "draft_num_predict",
)
_RELOADING_SINCE_0_30 = ("draft_num_predict", "shift")
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[+-]?(0|(?:{_PART.pattern})+)")
_WORTH_RELEASING = 1024
BRIEF_KEEP_ALIVE = 60
"""Seconds. A model that is unloaded sooner after an answer was asked to go, or was evicted."""


class LoadOptions(NamedTuple):
    """The options that make Ollama reload a model when they change."""

    num_ctx: int | None = None
    others: tuple[tuple[str, float], ...] = ()

    def at_most(self, context: int | None) -> "LoadOptions":
        return self._replace(num_ctx=context) if context and (self.num_ctx or 0) > context else self

    def as_fields(self) -> dict[str, Any]:
        """Those of a request that has them."""
        options = dict(self.others) | ({"num_ctx": self.num_ctx} if self.num_ctx else {})
        shift = {"shift": False} if options.pop("shift", None) is not None else {}
        return {"options": options} | shift

    def as_heeded_by(self, version: str, engine: str) -> "LoadOptions":
        if engine == "mlx":
            return LoadOptions(None, tuple(each for each in self.others if each[0] == "shift"))
        if not self.others or is_at_least(version, 0, 30):
            return self
        return self._replace(
            others=tuple(each for each in self.others if each[0] not in _RELOADING_SINCE_0_30)
        )


NO_OPTIONS = LoadOptions()


@dataclass(slots=True)
class Request:
    route: Route
    received: bytes | None
    """Its body as it came, which is sent on unchanged. None once it has been edited."""
    headers: dict[str, str] = field(default_factory=dict)
    query: str = ""
    model: str = ""
    """As the client spelled it. Empty on the routes that name none."""
    name: ModelName | None = None
    options: LoadOptions = NO_OPTIONS
    prompt: Prompt = field(default_factory=Prompt)
    max_tokens: int | None = None
    keep_alive: float | None = None
    """In seconds, if it sets one."""
    unloads: bool = False
    truncates: bool | None = None
    """What its own `truncate` or `truncation` says."""
    uses_cloud: bool = False
    has_tools: bool = False
    streams: bool = False
    needs_counts: bool = False
    """Corral wants the counts of an OpenAI stream, although its client did not ask for them."""
    may_be_cut: bool = False
    """Its prompt fits nowhere, and the client is being told so."""
    defaults: Mapping[str, Any] | None = None
    """The `options` and `keep_alive` of its alias, where its own dialect cannot say them."""
    slot: int | None = None
    """The one that a llama.cpp server must run it in."""
    parsed: JsonBody | None = None

    @classmethod
    def of(cls, route: Route, fields: Mapping[str, Any], headers: dict[str, str]) -> Self:
        """One that Corral makes itself."""
        model = str(fields.get("model") or "")
        return cls(route, None, headers, model=model, parsed=JsonBody.of(fields))

    @property
    def size(self) -> int:
        return self.json().size if self.received is None else len(self.received)

    @property
    def has_json(self) -> bool:
        is_opaque = self.route.kind in (Kind.WEB, Kind.ANY_BACKEND) or self.route.takes_form
        return not is_opaque and self.route is not routes.OPENAI_MODEL

    @property
    def is_compressed(self) -> bool:
        return self.headers.get("content-encoding") == "zstd" and not self.route.is_native

    @property
    def plain_headers(self) -> dict[str, str]:
        """For a body that Corral writes itself, and does not compress."""
        return {name: value for name, value in self.headers.items() if name != "content-encoding"}

    @property
    def key(self) -> str | None:
        return self.name.key if self.name else None

    @property
    def is_lookup(self) -> bool:
        """It needs no slot, and no model loaded."""
        return self.route.kind is Kind.SHOW or self.unloads

    @property
    def keeps_briefly(self) -> bool:
        return self.keep_alive is not None and self.keep_alive < BRIEF_KEEP_ALIVE

    @property
    def target(self) -> str:
        """Rebuilt from the route table, so that the path checked is the path sent."""
        path = self.route.path
        if self.route is routes.OPENAI_MODEL:
            path = path[:-1] + quote(self.model, safe=":")
        return f"{path}?{self.query}" if self.query else path

    def body(self) -> bytes:
        return self.json().encode() if self.received is None else self.received

    def json(self, max_size: int = 2**63) -> JsonBody:
        """It is parsed at the first call, and shared with every request made from this one."""
        if self.parsed is None:
            data = self.body()
            self.parsed = JsonBody.parse(decompress(data, max_size) if self.is_compressed else data)
        return self.parsed

    def release(self) -> None:
        """Before a wait, so that it takes no more memory than its text."""
        is_small = self.received is not None and len(self.received) < _WORTH_RELEASING
        if self.parsed is not None and not is_small:
            self.parsed.release()

    def overriding(self, changes: Mapping[str, object]) -> Self:
        parsed = self.json().overriding(changes)
        return replace(self, received=None, parsed=parsed, headers=self.plain_headers)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        options = _load_options(defaults["options"])
        return replace(self, defaults=defaults, options=options, keep_alive=_keep_alive(defaults))

    def asking_for_counts(self) -> Self:
        if not self.needs_counts:
            return self
        wishes = self.json().get("stream_options", {})
        return self.overriding({"stream_options": wishes | {"include_usage": True}})

    def for_model(self, model: str) -> Self:
        if model == self.model:
            return self
        if self.route is routes.OPENAI_MODEL:
            return replace(self, model=model)
        if self.route.takes_form:  # the query overrides the form
            return replace(self, model=model, query=f"model={quote(model)}&{self.query}")
        return replace(self.overriding({"model": model}), model=model)


def read_request(request: Request, path: str = "", prompt: Prompt | None = None) -> Request:
    """Fills in what its body says, but for a `prompt` that is known already.

    `path` matters only on the route that names a model there.
    """
    route = request.route
    if route.kind in (Kind.WEB, Kind.ANY_BACKEND):
        request.uses_cloud = route.kind is Kind.WEB
        return request

    if route is routes.OPENAI_MODEL:
        request.model = path.removeprefix(route.path[:-1])
    elif route.takes_form:
        request.model = _transcription_model(request)
    else:
        _read_json(request, request.json().as_sent, prompt)

    if not request.model.strip():
        if route.path in ("/api/generate", "/api/embed"):
            raise ApiError(404, "model '' not found")
        raise ApiError(400, "model is required")
    try:
        request.name = parse_name(request.model)
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    request.uses_cloud = request.uses_cloud or request.name.source is Source.CLOUD
    return request


def native_request(body: Mapping[str, object], original: Request) -> Request:
    """A request that Corral sends in the original's place, with its ID and other headers."""
    route = routes.CHAT if "messages" in body else routes.GENERATE
    headers, model = original.plain_headers, str(body.get("model") or "")
    request = Request(route, None, headers, model=model, parsed=JsonBody.of(body, original.parsed))
    request.keep_alive, request.may_be_cut = _keep_alive(body), original.may_be_cut
    request.options = original.options
    return request


def as_native(request: Request, server: ServerInfo) -> dict[str, Any]:
    """The body that Ollama makes of a request for text. Raises ApiError for an unknown shape."""
    codec = request.route.codec
    assert issubclass(codec, TextCodec)
    body = codec.native_request(request.json())
    if defaults := request.defaults:
        body |= {**defaults, "options": defaults["options"] | body["options"]}
    if server.is_ollama and not is_at_least(server.version, 0, 40, 15):
        body["options"] = {**codec.sampling_defaults, **body["options"]}
    return body


def has_grammar(request: Request) -> bool:
    """Whether the server must compile one, which some schemas make it die of."""
    names = ("format", "response_format", "text", "output_config", "output_format")
    wishes = map(request.json().get, names) if request.route.answers_in_tokens else ()
    return any(isinstance(each, dict) and "type" in str(each) for each in wishes)


def without_web_search(request: Request) -> Request | None:
    """None unless it offers the model that tool among others, as coding agents do by default."""
    if request.route.is_native or not request.has_tools:
        return None
    if not _has_web_search(tools := request.json().as_sent["tools"]):
        return None
    kept = [tool for tool in tools if not _is_web_search(tool)]
    return read_request(request.overriding({"tools": kept})) if kept else None


def _read_json(request: Request, fields: JsonBody, prompt: Prompt | None) -> None:
    route = request.route
    request.model = fields.text("model")
    if route is routes.SHOW:
        request.model = request.model or fields.text("name")
        return

    request.has_tools = bool(fields.get("tools"))
    if "truncate" in fields or not route.is_native:
        request.truncates = _truncates(fields)
    if route.kind is Kind.EMBED or route.reranks:
        request.prompt = prompt or Prompt(text_size(fields))
    else:
        request.streams = bool(fields.get("stream", route.codec.streams_by_default))
        request.prompt = prompt or fingerprint(fields, request.streams)

    if not route.is_native:
        limits = map(fields.get, ("max_completion_tokens", "max_tokens", "max_output_tokens"))
        request.max_tokens = _positive(next(filter(None, limits), None))
        # On these routes a repeated `model` key can reach the cloud without being the last.
        request.uses_cloud = any(map(_has_web_search, fields.every("tools"))) or any(
            isinstance(model, str) and is_cloud(model) for model in fields.every("model")
        )
        return

    request.keep_alive = _keep_alive(fields)
    if isinstance(options := fields.get("options"), dict):
        request.options = _load_options(options)
        request.max_tokens = _positive(options.get("num_predict"))
    if fields.get("shift") is False:  # nearly every model shifts by default
        request.options = request.options._replace(others=(*request.options.others, ("shift", 0)))
    if route in (routes.CHAT, routes.GENERATE) and request.keep_alive == 0:
        request.unloads = not fields.get("messages" if route is routes.CHAT else "prompt")


def _truncates(fields: JsonBody) -> bool | None:
    if isinstance(said := fields.get("truncate"), bool):
        return said
    return {"auto": True, "disabled": False}.get(str(fields.get("truncation")))


def _transcription_model(request: Request) -> str:
    # Go drops a query pair that holds a semicolon.
    query = "&".join(pair for pair in request.query.split("&") if ";" not in pair)
    for key, value in parse_qsl(query, keep_blank_values=True):
        if key == "model":
            return value
    return form_field(request.body(), request.headers.get("content-type", ""), "model")


def _load_options(options: Mapping[str, Any]) -> LoadOptions:
    others = tuple(
        (name, value)
        for name in _RELOADING_OPTIONS
        if isinstance(value := options.get(name), int | float)
    )
    return LoadOptions(_positive(options.get("num_ctx")), others)


def _has_web_search(tools: object) -> bool:
    return isinstance(tools, list) and any(map(_is_web_search, tools))


def _is_web_search(tool: object) -> bool:
    return isinstance(tool, dict) and any(
        fold(key) == "type" and isinstance(value, str) and value.startswith("web_search")
        for key, value in tool.items()
    )


def _keep_alive(fields: Mapping[str, Any]) -> float | None:
    """Infinite if it is negative, as Ollama has it, or if it is no duration."""
    if "keep_alive" not in fields:
        return None
    if isinstance(given := fields["keep_alive"], str) and _DURATION.fullmatch(given):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(given))
        given = -seconds if given.startswith("-") else seconds
    return given if type(given) in (int, float) and given >= 0 else inf


def _positive(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**63 else None
