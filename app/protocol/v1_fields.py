"""The fields of a `/v1` request that Ollama, or a translation to its own API, would not heed.

Each is honoured in another way where that is simple. The client is told of the rest.
"""

import re
from typing import Any

from app.protocol import routes
from app.protocol.codecs.anthropic_requests import output_schema
from app.protocol.codecs.base import Fields, TextCodec
from app.protocol.inventory import is_at_least
from app.protocol.requests import Request
from app.protocol.servers import ServerInfo

_SCHEMAS = ("tools", "response_format", "text")
_TRANSLATED = {
    *("model", "messages", "prompt", "suffix", "input", "instructions", "system", *_SCHEMAS),
    *("stream", "stream_options", "reasoning", "reasoning_effort", "thinking", "think"),
    *("output_config", "output_format", "truncate", "truncation", "logprobs", "top_logprobs"),
}
_CHANGE_NO_ANSWER = {
    *("metadata", "client_metadata", "user", "safety_identifier", "service_tier", "store"),
    *("include", "prompt_cache_key", "cache_control", "cache_prompt", "context_management"),
}
_IGNORED_BY_OLLAMA: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "background": (False,),
    "tool_choice": ("auto", {"type": "auto"}),
    "parallel_tool_calls": (True,),
    "logit_bias": ({},),
    **dict.fromkeys(("functions", "function_call", "audio", "conversation"), ()),
    **dict.fromkeys(("top_k", "min_p", "repeat_penalty", "repetition_penalty"), ()),
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs", "chat_template_kwargs"), ()),
}
"""Each with the values that ask for nothing."""
_NEED_TOOLS = ("tool_choice", "parallel_tool_calls")
_TOOL_TYPES = (None, "function", "namespace", "tool_search")
_ANY_JSON = {"type": "json_object"}
_ANY_OBJECT = {"type": "json_schema", "name": "answer", "schema": {"type": "object"}}
_is_printable = re.compile(r"\w{1,40}", re.ASCII).fullmatch
_MOST_NAMED = 10


def for_ollama(request: Request, server: ServerInfo) -> Request:
    """The same request, in words that this Ollama heeds."""
    if request.route.is_native or not request.route.answers_in_tokens:
        return request
    fields, changes = request.json(), dict[str, object]()
    if "max_completion_tokens" in fields and not is_at_least(server.version, 0, 40):
        changes["max_tokens"] = fields["max_completion_tokens"]
    if "tool_choice" in fields and (chosen := _chosen_tools(request)) is not None:
        changes |= {"tools": chosen or None, "tool_choice": None}
    if isinstance(text := fields.get("text"), dict) and text.get("format") == _ANY_JSON:
        changes["text"] = text | {"format": _ANY_OBJECT}
    return request.overriding(changes) if changes else request


def needs_translation(request: Request) -> bool:
    """Only Ollama's own routes can say what it asks for."""
    if request.uses_cloud:
        return False
    is_formatted = request.route is routes.MESSAGES and output_schema(request.json())
    return bool(request.defaults or is_formatted)


def ignored_by_ollama(request: Request) -> list[str]:
    if request.route.is_native or not request.route.answers_in_tokens:
        return []
    names = _asking(request)
    if "tool_choice" in names and _chosen_tools(request) is not None:
        names.remove("tool_choice")
    if needs_translation(request):
        names += filter(_is_printable, _unknown(request))
    return names[:_MOST_NAMED]


def untranslated(request: Request) -> list[str]:
    """Those that another kind of server may heed, and that a translation would drop."""
    return [] if request.route.is_native else _asking(request) + _unknown(request)


def translates_whole(request: Request) -> bool:
    """Whether it will mean the same to Ollama. A field that is not known here may well not."""
    fields = request.json()
    tools, output = fields.get("tools", []), fields.get("output_config", {})
    return (
        not _unknown(request)
        and (isinstance(output, dict) and output.keys() <= {"effort"})
        and isinstance(tools, list)
        and all(isinstance(each, dict) and each.get("type") in _TOOL_TYPES for each in tools)
        and all(fields.get(name) == fields.as_sent.get(name) for name in _SCHEMAS)  # has no nulls
        and not fields.get("logprobs")
    )


def _asking(request: Request) -> list[str]:
    fields = request.json()
    return [
        name
        for name in fields
        if name in _IGNORED_BY_OLLAMA
        and name not in _option_names(request)
        and fields[name] not in _IGNORED_BY_OLLAMA[name]
        and (request.has_tools or name not in _NEED_TOOLS)
    ]


def _unknown(request: Request) -> list[str]:
    known = (_TRANSLATED, _CHANGE_NO_ANSWER, _IGNORED_BY_OLLAMA, _option_names(request))
    return [name for name in request.json() if not any(name in each for each in known)]


def _option_names(request: Request) -> Fields:
    assert issubclass(request.route.codec, TextCodec)
    return request.route.codec.option_names


def _chosen_tools(request: Request) -> list[Any] | None:
    """Those that its `tool_choice` leaves. None unless that is `none`, or names one of them."""
    choice, tools = request.json()["tool_choice"], request.json().as_sent.get("tools")
    if choice in ("none", {"type": "none"}):
        return []
    if not ((name := _name_of(choice)) and isinstance(tools, list)):
        return None
    return [each for each in tools if _name_of(each) == name] or None


def _name_of(tool: object) -> object:
    named = isinstance(tool, dict) and (tool.get("function") or tool)
    return named.get("name") if isinstance(named, dict) else None
