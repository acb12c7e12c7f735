"""A request to `/v1/messages`, as Ollama hands it to `/api/chat`."""

from collections.abc import Iterator
from typing import Any

from app.ollama.codecs.base import Fields, Message


def to_native(fields: Fields) -> dict[str, Any]:
    system = _text(_blocks(fields.get("system", "")))
    messages = [{"role": "system", "content": system}] if system else []
    for message in fields["messages"]:
        messages += _messages(message["role"].lower(), _blocks(message["content"]))
    # Asking for thought is the default, and `/api/chat` would refuse it for a model without any.
    think = False if fields.get("thinking", {}).get("type") == "disabled" else None
    return {
        "messages": messages,
        "tools": [*map(_tool, fields.get("tools", ()))] or None,
        "think": think,
    }


def _messages(role: str, blocks: list[dict[str, Any]]) -> Iterator[Message]:
    """Each tool's result becomes a message of its own."""
    for block in _of_type("tool_result", blocks):
        result = _content(_blocks(block.get("content", "")))
        yield {"role": "tool", "tool_call_id": block.get("tool_use_id", "")} | result
    message = _content(blocks)
    for block in _of_type("thinking", blocks):
        message["thinking"] = block.get("thinking", "")
    if calls := _of_type("tool_use", blocks):
        message["tool_calls"] = [
            {
                "id": each["id"],
                "function": {"name": each["name"], "arguments": each.get("input", {})},
            }
            for each in calls
        ]
    if any(message.values()):
        yield {"role": role} | message


def _content(blocks: list[dict[str, Any]]) -> Message:
    images = [block["source"]["data"] for block in _of_type("image", blocks)]
    return {"content": _text(blocks)} | ({"images": images} if images else {})


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    described = {"name": tool["name"], "description": tool.get("description", "")}
    return {
        "type": "function",
        "function": described | {"parameters": tool.get("input_schema", {})},
    }


def _blocks(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _text(blocks: list[dict[str, Any]]) -> str:
    return "".join(block.get("text", "") for block in _of_type("text", blocks))


def _of_type(kind: str, blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [block for block in blocks if block.get("type") == kind]
