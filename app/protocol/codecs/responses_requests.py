"""A request to `/v1/responses`, as Ollama hands it to `/api/chat`."""

import json
from collections.abc import Iterator
from typing import Any

from app.protocol.codecs.base import Fields, Message, think_for
from app.protocol.errors import ApiError

KEEPS_NO_HISTORY = "keeps no `previous_response_id`; send the whole history in `input`"


def to_native(fields: Fields) -> dict[str, Any]:
    if fields.get("previous_response_id"):
        raise ApiError(400, f"Ollama {KEEPS_NO_HISTORY}")
    given, instructions = fields.get("input", []), fields.get("instructions")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    messages += _messages([{"role": "user", "content": given}] if isinstance(given, str) else given)
    wish = fields.get("text", {}).get("format", {})
    return {
        "messages": messages,
        "tools": [*_tools(fields.get("tools", []))] or None,
        "format": wish.get("schema") if wish.get("type") == "json_schema" else None,
        "think": think_for(fields.get("reasoning", {}).get("effort")),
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
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                function = {
                    "name": item["name"],
                    "arguments": json.loads(item.get("arguments") or "{}"),
                }
                call = {"id": item.get("call_id", ""), "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                result = _content(item.get("output", ""))
                messages.append({"role": "tool", "tool_call_id": item.get("call_id", "")} | result)
            case "web_search_call":
                continue
            case _:
                raise ValueError
        if messages[-1]["role"] == "assistant":
            messages[-1], thought = messages[-1] | thought, {}
    return messages


def _content(parts: Any) -> Message:
    if isinstance(parts, str):
        return {"content": parts}
    images = [
        each["image_url"].split("base64,", 1)[1] for each in parts if each["type"] == "input_image"
    ]
    text = "".join(each["text"] for each in parts if each["type"] != "input_image")
    return {"content": text} | ({"images": images} if images else {})


def _tools(tools: list[dict[str, Any]], prefix: str = "") -> Iterator[dict[str, Any]]:
    for tool in tools:
        name = prefix + tool.get("name", "").removeprefix(prefix)
        if tool["type"] == "namespace":
            yield from _tools(tool.get("tools", []), f"{name}.")
        else:
            described = {
                "description": tool.get("description", ""),
                "parameters": tool.get("parameters", {}),
            }
            yield {"type": tool["type"], "function": {"name": name} | described}
