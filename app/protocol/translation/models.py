"""Other servers' models, with the fields that Ollama's clients expect of a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import PureWindowsPath
from typing import Any

import msgspec

from app.protocol.inventory import ModelInfo
from app.protocol.names import usable_name
from app.protocol.replies import InvalidReply

_STARTED = datetime.now(UTC).isoformat()
"""These servers do not say when a model was made, and some say that it was just now."""
_NEVER = "2999-01-01T00:00:00Z"
_EMBEDS = re.compile(r"embed|minilm|\b(bge|e5|gte)-", re.IGNORECASE)
_THINKS = re.compile(r"enable_thinking|<think>|reasoning_effort|reasoning_content")
_QUANTIZATION = re.compile(r"\b(I?Q\d\w*|B?F16|F32|MXFP4)\b", re.IGNORECASE)


class Facts(msgspec.Struct):
    """What llama.cpp adds to its entry in `/v1/models`."""

    n_vocab: int = 0
    n_embd: int = 0
    n_params: int = 0
    size: int = 0


class Listed(msgspec.Struct):
    id: str
    meta: Facts | None = None
    max_model_len: int | None = None
    """vLLM's name for the context."""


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


def read_models(body: bytes) -> list[Listed]:
    try:
        return msgspec.json.decode(body, type=_Listing).data
    except (ValueError, RecursionError):
        raise InvalidReply from None


def read_props(body: bytes) -> Props:
    try:
        return msgspec.json.decode(body, type=Props)
    except (ValueError, RecursionError):
        raise InvalidReply from None


def openai_model(listed: Listed, url: str) -> ModelInfo:
    """Nothing shows that two such servers have the same weights, so each has its own digest."""
    capabilities = ["embedding"] if _EMBEDS.search(listed.id) else ["completion", "tools"]
    return _model(listed, f"{url} {listed.id}", listed.max_model_len, capabilities)


def llama_cpp_model(listed: Listed, props: Props, embeds: bool) -> ModelInfo:
    file = PureWindowsPath(props.model_path).name  # which takes either kind of slash
    capabilities = ["embedding"] if embeds else [*_capabilities(props)]
    context = props.default_generation_settings.n_ctx
    info = _model(listed, f"{file} {listed.meta}", context, capabilities)
    quantization = found[1].upper() if (found := _QUANTIZATION.search(file)) else ""
    info.details.update(format="gguf", quantization_level=quantization)
    return info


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
    # With the oldest stamp, so that Ollama's entry is the one listed where they share a name.
    info = ModelInfo("", digest, max(facts.size, 1), 0, context, False, entry, listed.id)
    return info.renamed(usable_name(listed.id))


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
