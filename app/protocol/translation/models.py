"""Other servers' models, with the fields that Ollama's clients expect of a model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import PureWindowsPath
from typing import Any, Literal, TypeVar

import msgspec

from app.protocol.inventory import ModelInfo
from app.protocol.names import usable_name
from app.protocol.replies import InvalidReply
from app.protocol.translation.requests import LLAMA_CPP, SGLANG, VLLM

T = TypeVar("T")
_STARTED = datetime.now(UTC).isoformat()
"""These servers do not say when a model was made, and some say that it was just now."""
_NEVER = "2999-01-01T00:00:00Z"
_EMBEDS = re.compile(r"embed|minilm|\b(bge|e5|gte)-", re.IGNORECASE)
_RERANKS = re.compile(r"rerank|cross-encoder", re.IGNORECASE)
_THINKS = re.compile(r"enable_thinking|<think>|reasoning_effort|reasoning_content")
_QUANTIZATION = re.compile(r"\b(I?Q\d\w*|B?F16|F32|MXFP4)\b", re.IGNORECASE)


class Facts(msgspec.Struct):
    """What llama.cpp adds to its entry in `/v1/models`."""

    n_vocab: int = 0
    n_embd: int = 0
    n_params: int = 0
    size: int = 0
    n_ctx: int | None = None


class Status(msgspec.Struct):
    """Of one of the models of llama.cpp's router."""

    value: str = "loaded"
    args: list[str] = []
    """Its server's command line."""

    def flag(self, *names: str) -> str | None:
        pairs = zip(self.args, [*self.args[1:], ""], strict=False)
        return next((value for name, value in pairs if name in names), None)


class Listed(msgspec.Struct):
    id: str
    owned_by: str | None = None
    meta: Facts | None = None
    max_model_len: int | None = None
    """vLLM's name for the context."""
    status: Status | str | None = None
    architecture: Any = None

    @property
    def state(self) -> Status:
        return self.status if isinstance(self.status, Status) else Status()


class _Listing(msgspec.Struct):
    data: list[Listed]


class _Defaults(msgspec.Struct):
    n_ctx: int | None = None


class Props(msgspec.Struct):
    """llama.cpp's `/props`."""

    total_slots: int
    model_path: str = ""
    build_info: str = ""
    media_marker: str = ""
    """Random for each start."""
    is_sleeping: bool = False
    chat_template: str = ""
    chat_template_caps: dict[str, Any] = {}
    modalities: dict[str, Any] = {}
    default_generation_settings: _Defaults = msgspec.field(default_factory=_Defaults)


class RouterProps(msgspec.Struct):
    role: Literal["router"]
    max_instances: int = 0
    models_autoload: bool = True
    build_info: str = ""


def read_models(body: bytes) -> list[Listed]:
    return read_as(_Listing, body).data


def read_as(kind: type[T], body: bytes) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError):
        raise InvalidReply from None


def openai_model(listed: Listed, url: str) -> ModelInfo:
    """Nothing shows that two such servers have the same weights, so each has its own digest."""
    sole = _sole_purpose(listed)
    sees = isinstance(listed.architecture, dict) and "image" in str(
        listed.architecture.get("input_modalities")
    )
    capabilities = [sole] if sole else ["completion", "tools", *["vision"] * sees]
    context = listed.max_model_len or (listed.meta or Facts()).n_ctx
    return _model(listed, f"{url} {listed.id}", context, capabilities)


def llama_cpp_model(listed: Listed, props: Props, sole_purpose: str) -> ModelInfo:
    file = PureWindowsPath(props.model_path).name  # which takes either kind of slash
    capabilities = [sole_purpose] if sole_purpose else [*_capabilities(props)]
    context = props.default_generation_settings.n_ctx
    # Saved caches carry the digest, so this text must not change.
    facts = re.sub(r", n_ctx=\w+", "", str(listed.meta))
    info = _model(listed, f"{file} {facts}", context, capabilities)
    quantization = found[1].upper() if (found := _QUANTIZATION.search(file)) else ""
    info.details.update(format="gguf", quantization_level=quantization)
    return replace(info, served_by=LLAMA_CPP)


def as_declared(info: ModelInfo, declared: Sequence[str]) -> ModelInfo:
    """With the `capabilities` of the backend's settings."""
    own = [] if {*declared} & {"embedding", "rerank", "completion"} else info.capabilities
    is_adding = "completion" in (both := [*dict.fromkeys([*own, *declared])])
    return replace(info, entry=info.entry | {"capabilities": both if is_adding or not own else own})


def as_loaded(listing: Mapping[str, ModelInfo]) -> dict[str, ModelInfo]:
    return {
        key: replace(
            info, entry=info.entry | {"expires_at": _NEVER, "context_length": info.context_length}
        )
        for key, info in listing.items()
    }


def shown(info: ModelInfo) -> dict[str, Any]:
    """The reply of `/api/show`."""
    family = info.details["family"]
    context = {f"{family}.context_length": info.context_length} if info.context_length else {}
    return {
        "modelfile": "# This model is not served by Ollama, and has no Modelfile.\n",
        "parameters": "",
        "template": "{{ .Prompt }}",
        "details": info.details,
        "model_info": {"general.architecture": family} | context,
        "capabilities": info.entry["capabilities"],
        "modified_at": _STARTED,
    }


def _model(
    listed: Listed, identity: str, context: int | None, capabilities: list[str]
) -> ModelInfo:
    facts, digest = listed.meta or Facts(), sha256(identity.encode()).hexdigest()
    details = {
        "parent_model": "",
        "format": "",
        "family": "unknown",
        "families": ["unknown"],
        "parameter_size": _in_words(facts.n_params),
        "quantization_level": "",
    }
    entry = {"modified_at": _STARTED, "size": facts.size, "digest": digest, "details": details}
    entry["capabilities"] = capabilities
    server = listed.owned_by or ""
    server = VLLM if listed.max_model_len and server not in (LLAMA_CPP, SGLANG) else server
    # With the oldest stamp, so that Ollama's entry is the one listed where they share a name.
    info = ModelInfo("", digest, max(facts.size, 1), 0, context, False, entry, listed.id, server)
    return info.renamed(usable_name(listed.id))


def _sole_purpose(listed: Listed) -> str:
    """Empty for a model that chats. Only a router says how each was started."""
    if args := listed.state.args:
        embeds = {"--embedding", "--embeddings"} & {*args}
        return "rerank" if {"--rerank", "--reranking"} & {*args} else "embedding" * bool(embeds)
    return "rerank" if _RERANKS.search(listed.id) else "embedding" * bool(_EMBEDS.search(listed.id))


def _capabilities(props: Props) -> Iterator[str]:
    yield "completion"
    if props.chat_template_caps.get("supports_tools", "tools" in props.chat_template):
        yield "tools"
    if props.modalities.get("vision"):
        yield "vision"
    if _THINKS.search(props.chat_template):
        yield "thinking"


def _in_words(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M" if count else ""
