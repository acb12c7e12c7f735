"""Requests to Ollama's own routes, in OpenAI's dialect.

What would change the answer, and cannot be said, raises Unsupported.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from app.protocol.bodies import fold
from app.protocol.codecs.base import Fields, Message
from app.protocol.codecs.native import GenerateCodec, NativeCodec
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.errors import ApiError
from app.protocol.resume_prompts import images_in

CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"

_OPENAI_OPTIONS = ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")
_LLAMA_CPP_OPTIONS = ("top_k", "min_p", "typical_p", "repeat_penalty", "repeat_last_n")
"""The rest of Ollama's options only say how to load a model, or are ignored by Ollama too."""
_ONLY_OLLAMA = ("template", "context", "suffix", "logprobs", "_debug_render_only", "width")
_STRUCTS = ("tool_calls", "function")
_SCHEMA_KEYS = ("type", "description", "required", "properties", "items", "enum")


class Unsupported(Exception):
    """Its text completes a sentence that begins with the backend's name, and quotes no prompt."""


class Abilities(NamedTuple):
    """What one model on one server can honour."""

    is_llama_cpp: bool = False
    lacks: frozenset[str] = frozenset()
    """The capabilities, as Ollama names them, that it is known not to have."""


def generation(fields: Fields, is_chat: bool, abilities: Abilities) -> tuple[str, dict[str, Any]]:
    """The path and body. It always streams, which gives timings where the server gives none."""
    for name in filter(fields.get, _ONLY_OLLAMA):
        raise Unsupported(f"cannot honour `{name}`, which needs Ollama")
    body = _options(NativeCodec.options(fields), abilities) | _format(fields, abilities)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if not is_chat and fields.get("raw"):
        if fields.get("images"):
            raise Unsupported("cannot take images with `raw`")
        return COMPLETIONS_PATH, body | {"prompt": fields.get("prompt")}

    messages = (NativeCodec if is_chat else GenerateCodec).messages(fields)
    tools = fields.get("tools") if is_chat else None
    try:
        messages, tools = _folded(messages), _folded(tools)
        needs = {"tools": tools, "vision": images_in({"messages": messages})}
        body["messages"] = [*_messages(messages)]
    except (AttributeError, LookupError, TypeError):
        raise ApiError(400, "a message has content or a tool call of an unknown shape") from None
    for capability in filter(needs.get, abilities.lacks):
        raise Unsupported(f"runs a model that does not support {capability}")
    return CHAT_PATH, body | ({"tools": tools} if tools else {}) | _thinking(fields.get("think"))


def embedding(fields: Fields, is_legacy: bool, abilities: Abilities) -> dict[str, Any]:
    """`/api/embeddings` is the legacy route, whose vectors are not scaled to length 1."""
    if not is_legacy:
        return {"input": fields.get("input"), "encoding_format": "float"}
    if not abilities.is_llama_cpp:
        raise Unsupported("cannot give the unscaled vectors of /api/embeddings; use /api/embed")
    return {"input": fields.get("prompt"), "embd_normalize": -1}


def _options(options: Fields, abilities: Abilities) -> dict[str, Any]:
    limit = options.get("num_predict")
    names = (*_OPENAI_OPTIONS, *_LLAMA_CPP_OPTIONS)
    body = {name: options[name] for name in names if options.get(name) is not None}
    for name in () if abilities.is_llama_cpp else sorted(body.keys() & _LLAMA_CPP_OPTIONS):
        raise Unsupported(f"cannot honour the option `{name}`, which OpenAI's API lacks")
    if body.get("seed") == -1:  # Ollama's word for a random one
        del body["seed"]
    if isinstance(limit, int | float) and 1 <= limit < 2**31:
        body["max_tokens"] = int(limit)
    return body


def _format(fields: Fields, abilities: Abilities) -> dict[str, Any]:
    if not (wish := fields.get("format")):
        return {}
    if wish != "json" and not isinstance(wish, dict):
        raise ApiError(400, 'invalid format; expected "json" or a JSON Schema object')
    schema = {"type": "object"} if wish == "json" else wish
    if fields.get("raw") and "messages" not in fields:
        if not abilities.is_llama_cpp:
            raise Unsupported("cannot honour `format` with `raw`")
        return {"json_schema": schema}
    described = {"name": "answer", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def _thinking(think: object) -> dict[str, Any]:
    """OpenAI's API has no switch. llama.cpp, vLLM and SGLang hand these to the model's template."""
    if think is None:
        return {}
    level = {"reasoning_effort": think} if isinstance(think, str) else {}
    return level | {"chat_template_kwargs": level | {"enable_thinking": bool(think)}}


def _folded(value: Any) -> Any:
    """As Ollama reads a message or a tool: keys in any case, as .NET writes them, and no nulls."""
    if isinstance(value, list):
        return [*map(_folded, value)]
    if not isinstance(value, dict):
        return value
    fields = {fold(key): item for key, item in value.items() if item is not None}
    if isinstance(schema := fields.get("parameters"), dict):
        fields["parameters"] = _folded_schema(schema)
    return fields | {key: _folded(fields[key]) for key in _STRUCTS if key in fields}


def _folded_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The names of its properties are the user's, and keep their case."""
    folded = {fold(k) if fold(k) in _SCHEMA_KEYS else k: v for k, v in schema.items()}
    if isinstance(named := folded.get("properties"), dict):
        folded["properties"] = {
            name: _folded_schema(each) if isinstance(each, dict) else each
            for name, each in named.items()
        }
    return {k: v for k, v in folded.items() if v is not None or k not in _SCHEMA_KEYS}


def _messages(messages: list[Message]) -> Iterator[Message]:
    """OpenAI's API ties a tool's result to its call by an ID, which Ollama's clients leave out."""
    unanswered: list[dict[str, Any]] = []
    for number, native in enumerate(messages):
        message = OpenAICodec.from_native(native | {"role": native.get("role", "").lower()})
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]  # servers know one or the other
        if calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                call["id"] = call.get("id") or f"c{number:04}{index:04}"  # Mistral wants 9 letters
                call["function"].pop("index", None)
            unanswered = [*calls]
        if message["role"] == "tool" and unanswered:
            call = _call_answered_by(message, unanswered)
            unanswered.remove(call)
            message["tool_call_id"] = call["id"]
        yield message


def _call_answered_by(result: Message, calls: list[dict[str, Any]]) -> dict[str, Any]:
    return min(
        calls,
        key=lambda call: (
            call["id"] != result.get("tool_call_id"),
            call["function"].get("name") != result.get("name"),
        ),
    )
