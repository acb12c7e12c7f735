"""Requests to Ollama's own routes, in OpenAI's dialect.

What would change the answer, and cannot be said, raises Unsupported.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from app.protocol.bodies import fold
from app.protocol.codecs.base import Fields, Message
from app.protocol.codecs.native import GenerateCodec, NativeCodec
from app.protocol.codecs.openai import OPENAI_OPTIONS, OpenAICodec
from app.protocol.errors import ApiError
from app.protocol.resume_prompts import images_in

CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"

LLAMA_CPP, VLLM, SGLANG = "llamacpp", "vllm", "sglang"
"""As each names itself in `/v1/models`."""
_OTHER_OPTIONS = ("top_k", "min_p", "typical_p", "repeat_penalty", "repeat_last_n")
"""The rest of Ollama's options only say how to load a model, or are ignored by Ollama too."""
_VLLM_NAMES = {"top_k": "top_k", "min_p": "min_p", "repeat_penalty": "repetition_penalty"}
_NAMES_ON = {LLAMA_CPP: {e: e for e in _OTHER_OPTIONS}, VLLM: _VLLM_NAMES, SGLANG: _VLLM_NAMES}
_SPECIAL_TOKENS = 8
_ONLY_OLLAMA = ("template", "context", "suffix", "logprobs", "_debug_render_only", "width")
_STRUCTS = ("tool_calls", "function")
_SCHEMA_KEYS = ("type", "description", "required", "properties", "items", "enum")


class Unsupported(Exception):
    """Its text completes a sentence that begins with the backend's name, and quotes no prompt."""


class Abilities(NamedTuple):
    """What one model on one server can honour."""

    server: str = ""
    context: int | None = None
    lacks: frozenset[str] = frozenset()
    """The capabilities, as Ollama names them, that it is known not to have."""

    @property
    def is_llama_cpp(self) -> bool:
        return self.server == LLAMA_CPP


def generation(fields: Fields, is_chat: bool, abilities: Abilities) -> tuple[str, dict[str, Any]]:
    """The path and body. It always streams, which gives timings where the server gives none."""
    for name in filter(fields.get, _ONLY_OLLAMA):
        raise Unsupported(f"cannot honour `{name}`, which needs Ollama")
    body = sampling(NativeCodec.options(fields), abilities) | _format(fields, abilities)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if not is_chat and fields.get("raw"):
        if fields.get("images"):
            raise Unsupported("cannot take images with `raw`")
        lifted = {} if "max_tokens" in body else _no_limit(str(fields.get("prompt")), abilities)
        return COMPLETIONS_PATH, body | lifted | {"prompt": fields.get("prompt")}

    messages = (NativeCodec if is_chat else GenerateCodec).messages(fields)
    tools = fields.get("tools") if is_chat else None
    try:
        messages, tools = _folded(messages), [*map(_tool, tools or ())]
        needs = {"tools": tools, "vision": images_in({"messages": messages})}
        body |= _left_open([*_messages(messages)], abilities)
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


def sampling(options: Fields, abilities: Abilities) -> dict[str, Any]:
    """Ollama's options, as fields."""
    limit, names = options.get("num_predict"), _NAMES_ON.get(abilities.server, {})
    body = {name: options[name] for name in OPENAI_OPTIONS if options.get(name) is not None}
    for name in (each for each in _OTHER_OPTIONS if options.get(each) is not None):
        if name not in names:
            raise Unsupported(f"cannot honour the option `{name}`, which OpenAI's API lacks")
        body[names[name]] = options[name]
    if body.get("top_k") == 0 and not abilities.is_llama_cpp:  # which means no limit
        body["top_k"] = -1
    if body.get("seed") == -1:  # Ollama's word for a random one
        del body["seed"]
    if isinstance(limit, int | float) and 1 <= limit < 2**31:
        body["max_tokens"] = int(limit)
    return body


def _no_limit(prompt: str, abilities: Abilities) -> dict[str, Any]:
    """OpenAI's completions stop after 16 tokens, unless they are told otherwise."""
    if abilities.server != SGLANG:
        return {"max_tokens": None}
    # It takes only a number, and one that the context can hold. No token is shorter than a byte.
    room = (abilities.context or 0) - len(prompt.encode(errors="replace")) - _SPECIAL_TOKENS
    if room < 1:
        raise Unsupported("needs `num_predict` for a `raw` prompt of this length")
    return {"max_tokens": room}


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


def _left_open(messages: list[Message], abilities: Abilities) -> dict[str, Any]:
    """Ollama goes on from a last message of the assistant's. llama.cpp does so unasked."""
    *earlier, last = messages or [{}]
    if not earlier or last["role"] != "assistant" or last.get("tool_calls"):
        return {"messages": messages}
    if not (last["content"] or last.get("reasoning")):
        return {"messages": earlier}  # llama.cpp would have the model write the role's name
    if last["content"] and abilities.server in (VLLM, SGLANG):
        return {
            "messages": messages,
            "continue_final_message": True,
            "add_generation_prompt": False,
        }
    return {"messages": messages}


def as_ollama_reads(message: Message) -> Message:
    """With its keys and its role in lower case, and with no nulls but those in tools' arguments."""
    folded: Message = _folded(message)
    return folded | {"role": str(folded.get("role", "")).lower()}


def _tool(given: Any) -> dict[str, Any]:
    """Ollama needs no `type`, and its Go client may send an empty one. Other servers do need it."""
    tool: dict[str, Any] = _folded(given)
    return tool if tool.get("type") else tool | {"type": "function"}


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
    unanswered: list[tuple[int, dict[str, Any]]] = []
    turn = 0  # a client may keep each frame of one answer as a message
    for number, native in enumerate(messages):
        message = OpenAICodec.from_native(native | {"role": native.get("role", "").lower()})
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]  # servers know one or the other
        if calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                call["id"] = call.get("id") or f"c{number:04}{index:04}"  # Mistral wants 9 letters
                call["function"].pop("index", None)
            unanswered += ((turn, call) for call in calls)
        if message["role"] == "tool" and unanswered:
            message["tool_call_id"] = _take_answered(message, unanswered)["id"]
        turn += message["role"] != "assistant"
        yield message


def _take_answered(result: Message, calls: list[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
    """The call with its ID, or else one of the latest turn, by name if it can be."""
    ranks = [
        (
            call["id"] != result.get("tool_call_id"),
            -turn,
            call["function"].get("name") != result.get("name"),
        )
        for turn, call in calls
    ]
    return calls.pop(ranks.index(min(ranks)))[1]
