"""The tools of `/v1/responses`. `/api/chat` has no namespaces, so they become prefixes."""

import json
from collections.abc import Iterator
from typing import Any

from app.protocol.codecs.base import Fields

Tool = dict[str, Any]
SEARCH = "tool_search"
"""With this tool, a model asks its client for more tools."""


def to_native(tools: list[Tool]) -> Iterator[Tool]:
    for namespace, tool in _members(tools):
        is_search = tool["type"] == SEARCH
        if is_search and tool.get("execution") not in (None, "client"):
            raise ValueError
        function = {
            "name": SEARCH if is_search else qualified(namespace, tool.get("name", "")),
            "description": tool.get("description", ""),
            "parameters": tool.get("parameters", {}),
        }
        yield {"type": "function" if is_search else tool["type"], "function": function}


def qualified(namespace: str, name: str) -> str:
    if not namespace or name.startswith((f"{namespace}.", f"{namespace}_")):
        return name
    return namespace + name if name.startswith("_") else f"{namespace}.{name}"


def search_result(tools: list[Tool]) -> str:
    """As the model reads it."""
    found = [e | {"name": f"{space}.{e['name']}"} if space else e for space, e in _members(tools)]
    return json.dumps(found, separators=(",", ":"), ensure_ascii=False)


def call_item(fields: Fields, name: str) -> dict[str, Any]:
    """How the reply to a request begins a call to the tool that the model knows by this name."""
    tools, items = [*fields.get("tools", ())], fields.get("input")
    if name == SEARCH and any(each.get("type") == SEARCH for each in tools):
        return {"type": "tool_search_call", "execution": "client"}
    for item in items if isinstance(items, list) else ():
        tools += item.get("tools", ()) if item.get("type") == "tool_search_output" else ()
    for space, tool in _members(tools):
        own = tool.get("name", "")
        if space and name in (qualified(space, own), f"{space}.{own}", f"{space}:{own}"):
            return {"type": "function_call", "namespace": space, "name": own}
    return {"type": "function_call", "name": name}


def _members(tools: list[Tool], namespace: str = "") -> Iterator[tuple[str, Tool]]:
    for tool in tools:
        if tool.get("type") == "namespace":
            yield from _members(tool.get("tools") or [], qualified(namespace, tool.get("name", "")))
        else:
            yield namespace, tool
