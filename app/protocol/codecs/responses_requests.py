"""A request to `/v1/responses`, as Ollama hands it to `/api/chat`."""

import json
from typing import Any

from app.protocol.codecs import responses_tools
from app.protocol.codecs.base import Fields, Message, as_sent, think_for
from app.protocol.errors import ApiError

KEEPS_NO_HISTORY = "keeps no `previous_response_id`; send the whole history in `input`"


def to_native(fields: Fields) -> dict[str, Any]:
    if fields.get("previous_response_id"):
        raise ApiError(400, f"Ollama {KEEPS_NO_HISTORY}")
    given, instructions = fields.get("input", []), fields.get("instructions")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    messages += _messages([{"role": "user", "content": given}] if isinstance(given, str) else given)
    wish = as_sent(fields).get("text", {}).get("format") or {}
    return {
        "messages": messages,
        "tools": [*responses_tools.to_native(as_sent(fields).get("tools", []))] or None,
        "format": wish.get("schema") if wish.get("type") == "json_schema" else None,
        "think": fields.get("think", think_for(fields.get("reasoning", {}).get("effort"))),
    }


def _messages(items: list[dict[str, Any]]) -> list[Message]:
    """A thought, a text and tool calls are separate items, but one assistant message."""
    messages: list[Message] = []
    thought: Message = {}
    for item in items:
        match item.get("type", "message"):
            case "reasoning":
                thought = {"thinking": item.get("encrypted_content", "")}
                continue
            case "message":
                messages.append({"role": item["role"]} | _content(item["content"]))
            case "function_call":
                name = responses_tools.qualified(item.get("namespace", ""), item["name"])
                _add_call(messages, item, name, json.loads(item.get("arguments") or "{}"))
            case "function_call_output":
                _join_text_to_call(messages, item.get("call_id"))
                messages.append(_result(item) | _content(item.get("output", "")))
            case "tool_search_call":
                _add_call(messages, item, responses_tools.SEARCH, item.get("arguments", {}))
            case "tool_search_output":
                found = responses_tools.search_result(item.get("tools", []))
                named = {"tool_name": responses_tools.SEARCH, "content": found}
                messages.append(_result(item) | named)
            case "compaction":
                _add_summary(messages, json.loads(item["encrypted_content"]))
            case "compaction_trigger":
                advice = "use /v1/responses/compact, or a model with its `num_ctx` in its Modelfile"
                raise ApiError(400, f"Corral cannot translate a `compaction_trigger`; {advice}")
            case "web_search_call":
                continue
            case _:
                raise ValueError
        if messages[-1]["role"] == "assistant":
            messages[-1], thought = messages[-1] | thought, {}
    if thought.get("thinking"):
        messages.append({"role": "assistant", "content": ""} | thought)
    return messages


def _join_text_to_call(messages: list[Message], call_id: object) -> None:
    """A client may replay a text between a call and its result, which templates want together."""
    match messages[-2:]:
        case [{"tool_calls": calls} as calling, {"role": "assistant"} as said]:
            if "tool_calls" not in said and any(each["id"] == call_id for each in calls):
                text = "\n".join(filter(None, (calling["content"], said["content"])))
                messages[-2:] = [calling | said | {"content": text}]


def _add_call(messages: list[Message], item: Fields, name: str, arguments: object) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    call = {"id": item.get("call_id", ""), "function": {"name": name, "arguments": arguments}}
    messages[-1].setdefault("tool_calls", []).append(call)


def _result(item: Fields) -> Message:
    return {"role": "tool", "tool_call_id": item.get("call_id", "")}


def _add_summary(messages: list[Message], compacted: Fields) -> None:
    """Ollama's is plain JSON, which the model reads as the result of a tool."""
    if (compacted["type"], compacted["version"]) != ("ollama_compaction", 1):
        raise ValueError
    call = {"call_id": "call_ollama_compaction"}
    _add_call(messages, call, "ollama_compaction_summary", {"version": 1})
    messages.append(_result(call) | {"content": compacted["summary"]})
    messages += compacted.get("retained") or ()


def _content(parts: Any) -> Message:
    if isinstance(parts, str):
        return {"content": parts}
    images = [
        each["image_url"].split("base64,", 1)[1] for each in parts if each["type"] == "input_image"
    ]
    text = "".join(each["text"] for each in parts if each["type"] != "input_image")
    return {"content": text} | ({"images": images} if images else {})
