"""A client's request, read once for all that routing needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, quote

from app.errors import ApiError
from app.ollama import routes
from app.ollama.bodies import JsonBody, decompress, fold, form_field
from app.ollama.names import ModelName, Source, is_cloud, parse_name
from app.ollama.prompts import Prompt, fingerprint
from app.ollama.routes import Kind, Route

_RELOADING_OPTIONS = ("num_batch", "num_thread", "use_mmap", "num_gpu", "main_gpu")
_ZERO_DURATION = re.compile(r"[+-]?(0|([0.]+(ns|us|µs|ms|s|m|h))+)")


class LoadOptions(NamedTuple):
    """The options that make Ollama reload a model when they change."""

    num_ctx: int | None = None
    others: tuple[tuple[str, float], ...] = ()


@dataclass(slots=True)
class Request:
    route: Route
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)
    query: str = ""
    model: str = ""
    """As the client spelled it. Empty on the routes that name none."""
    name: ModelName | None = None
    options: LoadOptions = field(default_factory=LoadOptions)
    prompt: Prompt = field(default_factory=Prompt)
    max_tokens: int | None = None
    unloads: bool = False
    uses_cloud: bool = False

    @property
    def key(self) -> str | None:
        return self.name.key if self.name else None

    @property
    def is_lookup(self) -> bool:
        """It needs no slot, and no model loaded."""
        return self.route.kind is Kind.SHOW or self.unloads

    @property
    def target(self) -> str:
        """Rebuilt from the route table, so that the path checked is the path sent."""
        path = self.route.path
        if self.route is routes.OPENAI_MODEL:
            path = path[:-1] + quote(self.model, safe=":")
        return f"{path}?{self.query}" if self.query else path

    def json(self, max_size: int = 2**63, keeps_nulls: bool = False) -> JsonBody:
        compressed = self.headers.get("content-encoding") == "zstd"
        if compressed and not self.route.is_native:
            return JsonBody(decompress(self.body, max_size), keeps_nulls)
        return JsonBody(self.body, keeps_nulls)

    def overriding(self, changes: Mapping[str, object]) -> Self:
        headers = {key: value for key, value in self.headers.items() if key != "content-encoding"}
        return replace(self, body=self.json().overriding(changes), headers=headers)

    def for_model(self, model: str) -> Self:
        if model == self.model:
            return self
        if self.route is routes.OPENAI_MODEL:
            return replace(self, model=model)
        if self.route is routes.TRANSCRIBE:  # the query overrides the form
            return replace(self, model=model, query=f"model={quote(model)}&{self.query}")
        return replace(self.overriding({"model": model}), model=model)


def read_request(request: Request, path: str = "", max_size: int = 2**63) -> Request:
    """Fills in what its body says. `path` matters only on the route that names a model there."""
    route = request.route
    if route.kind in (Kind.WEB, Kind.ANY_BACKEND):
        request.uses_cloud = route.kind is Kind.WEB
        return request

    if route is routes.OPENAI_MODEL:
        request.model = path.rpartition("/")[2]
    elif route is routes.TRANSCRIBE:
        request.model = _transcription_model(request)
    else:
        _read_json(request, request.json(max_size))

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


def _read_json(request: Request, body: JsonBody) -> None:
    route, fields = request.route, body.fields
    request.model = body.text("model")
    if route is routes.SHOW:
        request.model = request.model or body.text("name")
        return

    request.prompt = fingerprint(fields)
    if route.kind is Kind.EMBED:
        request.prompt = Prompt(request.prompt.size)

    if not route.is_native:
        request.max_tokens = _positive(fields.get("max_tokens") or fields.get("max_output_tokens"))
        # On these routes a repeated `model` key can reach the cloud without being the last.
        request.uses_cloud = any(map(_has_web_search, body.every("tools"))) or any(
            isinstance(model, str) and is_cloud(model) for model in body.every("model")
        )
        return

    if isinstance(options := fields.get("options"), dict):
        request.options = _load_options(options)
        request.max_tokens = _positive(options.get("num_predict"))
    if route.kind is Kind.GENERATE and _is_zero(fields.get("keep_alive")):
        request.unloads = not fields.get("messages" if route is routes.CHAT else "prompt")


def _transcription_model(request: Request) -> str:
    # Go drops a query pair that holds a semicolon.
    query = "&".join(pair for pair in request.query.split("&") if ";" not in pair)
    for key, value in parse_qsl(query, keep_blank_values=True):
        if key == "model":
            return value
    return form_field(request.body, request.headers.get("content-type", ""), "model")


def _load_options(options: Mapping[str, Any]) -> LoadOptions:
    others = tuple(
        (name, value)
        for name in _RELOADING_OPTIONS
        if isinstance(value := options.get(name), int | float)
    )
    return LoadOptions(_positive(options.get("num_ctx")), others)


def _has_web_search(tools: object) -> bool:
    return isinstance(tools, list) and any(
        fold(key) == "type" and isinstance(value, str) and value.startswith("web_search")
        for tool in tools
        if isinstance(tool, dict)
        for key, value in tool.items()
    )


def _is_zero(keep_alive: object) -> bool:
    if isinstance(keep_alive, str):
        return bool(_ZERO_DURATION.fullmatch(keep_alive))
    return keep_alive == 0 and keep_alive is not False


def _positive(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**63 else None
