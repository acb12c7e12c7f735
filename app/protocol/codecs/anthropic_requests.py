"""A request to `/v1/messages`, as Ollama hands it to `/api/chat`."""

from typing import Any

from app.protocol.codecs.base import Fields, Message, as_sent


def to_native(fields: Fields) -> dict[str, Any]:
    texts = (each for each in _blocks(fields.get("system", "")) if each.get("type") == "text")
    system = "".join(each.get("text", "") for each in texts)
    messages = [{"role": "system", "content": system}] if system else []
    for message in as_sent(fields)["messages"]:
        messages += _messages(message["role"].lower(), message["content"])
    # Asking for thought is the default, and `/api/chat` would refuse it for a model without any.
    think = False if fields.get("thinking", {}).get("type") == "disabled" else None
    return {
        "messages": messages,
        "tools": [*map(_tool, as_sent(fields).get("tools", ()))] or None,
        "think": think,
        "format": output_schema(fields),
    }


def output_schema(fields: Fields) -> object:
    fields = as_sent(fields)
    config = fields.get("output_config")
    wish = (isinstance(config, dict) and config.get("format")) or fields.get("output_format")
    return wish.get("schema") if isinstance(wish, dict) else None


def effort(fields: Fields) -> str | None:
    """How hard a model that can think should do so."""
    is_said = fields.get("thinking", {}).get("type") in ("enabled", "disabled")
    if is_said or not isinstance(output := fields.get("output_config"), dict):
        return None
    level = str(output.get("effort")).strip().lower()
    level = "high" if level == "xhigh" else level
    return level if level in ("low", "medium", "high", "max") else None


def _messages(role: str, content: Any) -> list[Message]:
    """Each tool's result becomes a message of its own. In one pass, since agents send hundreds."""
    messages: list[Message] = []
    message: Message = {"content": ""}
    for block in _blocks(content):
        match block.get("type"):
            case "tool_result":
                called = block.get("tool_use_id", "")
                messages.append(result := {"role": "tool", "tool_call_id": called, "content": ""})
                for part in _blocks(block.get("content") or ""):
                    _add_content(result, part)
            case "web_search_tool_result":
                called, found = block["tool_use_id"], _found(block["content"])
                messages.append({"role": "tool", "tool_call_id": called, "content": found})
            case "tool_use" | "server_tool_use":
                function = {"name": block["name"], "arguments": block.get("input") or {}}
                message.setdefault("tool_calls", []).append(
                    {"id": block["id"], "function": function}
                )
            case "thinking":
                message["thinking"] = block.get("thinking", "")
            case _:
                _add_content(message, block)
    own = [{"role": role} | message] if any(message.values()) else []
    return messages + own if role == "user" else own + messages


def _found(content: Any) -> str:
    if isinstance(content, dict):
        return f"{content['type']}: {content['error_code']}"
    return "".join(f"- {each['title']}: {each['url']}\n" for each in content)


def _add_content(message: Message, block: dict[str, Any]) -> None:
    if (kind := block.get("type")) == "text":
        message["content"] += block.get("text") or ""
    elif kind == "image":
        message.setdefault("images", []).append(block["source"]["data"])


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    described = {"name": tool["name"], "description": tool.get("description", "")}
    return {
        "type": "function",
        "function": described | {"parameters": tool.get("input_schema", {})},
    }


def _blocks(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
