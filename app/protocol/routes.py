"""Ollama's routes, and what a fleet must do with each."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from app.protocol.codecs.anthropic import AnthropicCodec
from app.protocol.codecs.base import Codec, TextCodec
from app.protocol.codecs.native import GenerateCodec, NativeCodec
from app.protocol.codecs.opaque import (
    NativeOpaqueCodec,
    OpaqueCodec,
    RerankCodec,
    TranscriptionCodec,
)
from app.protocol.codecs.openai import CompletionsCodec, OpenAICodec
from app.protocol.codecs.responses import ResponsesCodec


class Kind(Enum):
    GENERATE = auto()
    EMBED = auto()
    SHOW = auto()
    """Any holder can answer, without a slot."""
    LISTING = auto()
    """Answered for the whole fleet."""
    ANY_BACKEND = auto()
    WEB = auto()
    """Relayed to ollama.com with the backend's account."""
    ACCOUNT = auto()
    """Reads or changes the backend's ollama.com identity."""
    MANAGE = auto()


@dataclass(frozen=True, eq=False)
class Route:
    path: str
    """A final `*` stands for one path segment."""
    methods: tuple[str, ...]
    kind: Kind
    codec: type[Codec] = NativeCodec

    @cached_property
    def is_native(self) -> bool:
        """The others go through Ollama's compatibility layer, which reads a body differently."""
        return not (self.path.startswith("/v1/") or self.reranks)

    @cached_property
    def reranks(self) -> bool:
        return self.codec is RerankCodec

    @cached_property
    def answers_in_tokens(self) -> bool:
        return self.kind is Kind.GENERATE and issubclass(self.codec, TextCodec)

    @cached_property
    def takes_form(self) -> bool:
        return self.codec is TranscriptionCodec


_POST, _GET, _READ = ("POST",), ("GET",), ("GET", "HEAD")

CHAT = Route("/api/chat", _POST, Kind.GENERATE)
GENERATE = Route("/api/generate", _POST, Kind.GENERATE, GenerateCodec)
OPENAI_CHAT = Route("/v1/chat/completions", _POST, Kind.GENERATE, OpenAICodec)
EMBED = Route("/api/embed", _POST, Kind.EMBED)
MESSAGES = Route("/v1/messages", _POST, Kind.GENERATE, AnthropicCodec)
OPENAI_EMBED = Route("/v1/embeddings", _POST, Kind.EMBED, OpenAICodec)
SHOW = Route("/api/show", _POST, Kind.SHOW)
OPENAI_MODEL = Route("/v1/models/*", _GET, Kind.SHOW, OpenAICodec)
COUNTING = (
    Route("/v1/messages/count_tokens", _POST, Kind.SHOW, AnthropicCodec),
    Route("/v1/responses/input_tokens", _POST, Kind.SHOW, ResponsesCodec),
)

ROUTES = (
    CHAT,
    GENERATE,
    OPENAI_CHAT,
    Route("/v1/audio/transcriptions", _POST, Kind.GENERATE, TranscriptionCodec),
    Route("/v1/audio/translations", _POST, Kind.GENERATE, TranscriptionCodec),
    Route("/v1/audio/speech", _POST, Kind.GENERATE, OpaqueCodec),
    Route("/v1/systemone", _POST, Kind.GENERATE, OpaqueCodec),
    Route("/v1/responses/compact", _POST, Kind.GENERATE, OpaqueCodec),
    Route("/v1/completions", _POST, Kind.GENERATE, CompletionsCodec),
    Route("/v1/responses", _POST, Kind.GENERATE, ResponsesCodec),
    MESSAGES,
    Route("/v1/images/generations", _POST, Kind.GENERATE, OpaqueCodec),
    Route("/v1/images/edits", _POST, Kind.GENERATE, OpaqueCodec),
    *(Route(f"{each}/rerank", _POST, Kind.GENERATE, RerankCodec) for each in ("/v1", "/v2", "")),
    EMBED,
    Route("/api/embeddings", _POST, Kind.EMBED),
    OPENAI_EMBED,
    SHOW,
    OPENAI_MODEL,
    *COUNTING,
    Route("/", _READ, Kind.LISTING),
    Route("/api/version", _READ, Kind.LISTING),
    Route("/api/tags", _READ, Kind.LISTING),
    Route("/api/ps", _GET, Kind.LISTING),
    Route("/api/status", _GET, Kind.LISTING),
    Route("/v1/models", _GET, Kind.LISTING, OpenAICodec),
    Route("/api/experimental/model-recommendations", _GET, Kind.ANY_BACKEND),
    Route("/api/experimental/web_search", _POST, Kind.WEB),
    Route("/api/experimental/web_fetch", _POST, Kind.WEB),
    Route("/api/push", _POST, Kind.ACCOUNT),
    Route("/api/me", _POST, Kind.ACCOUNT),
    Route("/api/usage", _GET, Kind.ACCOUNT),
    Route("/api/balance", _GET, Kind.ACCOUNT),
    Route("/api/signout", _POST, Kind.ACCOUNT),
    Route("/api/user/keys/*", ("DELETE",), Kind.ACCOUNT),
    Route("/api/pull", _POST, Kind.MANAGE),
    Route("/api/create", _POST, Kind.MANAGE),
    Route("/api/copy", _POST, Kind.MANAGE),
    Route("/api/delete", ("DELETE",), Kind.MANAGE),
    Route("/api/blobs/*", ("HEAD", "POST"), Kind.MANAGE),
)
_BY_PATH = {route.path: route for route in ROUTES}


def find_route(path: str, extra_paths: Collection[str] = ()) -> Route | None:
    """`path` is percent-decoded, since Ollama decodes before it routes."""
    if (route := _BY_PATH.get(path)) and not (route.reranks and path in extra_paths):
        return route
    if path in extra_paths:
        codec = OpaqueCodec if path.startswith("/v1/") else NativeOpaqueCodec
        return Route(path, _POST, Kind.GENERATE, codec)
    if path.startswith("/v1/models/") and not path.endswith("/"):  # a name may have slashes
        return OPENAI_MODEL
    parent, _, last = path.rpartition("/")
    return _BY_PATH.get(f"{parent}/*") if last else None
