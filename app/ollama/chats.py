"""One form for the three chat routes' requests, and the way back to each one's messages."""

import json
from dataclasses import dataclass
from typing import Any

from app.errors import ApiError
from app.ollama import routes
from app.ollama.dialects import Dialect
from app.ollama.routes import Route

Message = dict[str, Any]

CHAT_ROUTES = (routes.CHAT, routes.GENERATE, routes.OPENAI_CHAT)
OPENAI_OPTIONS = {"max_tokens": "num_predict"} | {
    name: name
    for name in ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")
}
"""The fields of an OpenAI request that are options to Ollama, and their names there."""


@dataclass(slots=True)
class Chat:
    route: Route
    fields: dict[str, Any]
    messages: list[Message]
    """In the route's dialect. A prompt is one user message, after any system prompt."""

    @classmethod
    def read(cls, route: Route, fields: dict[str, Any]) -> "Chat":
        if route is not routes.GENERATE:
            messages = fields.get("messages", [])
            if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
                raise ApiError(400, "messages must be a list of objects")
            return cls(route, fields, messages)
        if unusable := [
            name for name in ("raw", "suffix", "template", "context") if fields.get(name)
        ]:
            raise ApiError(400, f"{unusable[0]} cannot be used with a conversation or a pipeline")
        messages = []
        if fields.get("prompt"):
            images = {"images": fields["images"]} if fields.get("images") else {}
            messages = (
                [{"role": "system", "content": fields["system"]}] if "system" in fields else []
            )
            messages.append({"role": "user", "content": fields["prompt"]} | images)
        # The CLI sends an empty system prompt to mean none.
        return cls(route, fields, [each for each in messages if each["content"] != ""])

    @property
    def streams(self) -> bool:
        return bool(self.fields.get("stream", self.route.dialect is Dialect.NATIVE))

    @property
    def options(self) -> dict[str, Any]:
        return options_of(self.route, self.fields)

    @property
    def format(self) -> object:
        wish = self.fields.get("response_format")
        if self.route.dialect is Dialect.NATIVE or not isinstance(wish, dict):
            return self.fields.get("format")
        described = wish.get("json_schema")
        schema = described.get("schema") if isinstance(described, dict) else None
        return "json" if wish.get("type") == "json_object" else schema


def options_of(route: Route, fields: dict[str, Any]) -> dict[str, Any]:
    """By Ollama's own names."""
    if route.dialect is Dialect.NATIVE:
        options = fields.get("options", {})
        if not isinstance(options, dict):
            raise ApiError(400, "options must be an object")
        return dict(options)
    options = {native: fields[name] for name, native in OPENAI_OPTIONS.items() if name in fields}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    return options


def convert(messages: list[Message], source: Dialect, target: Dialect) -> list[Message]:
    if source is target:
        return messages
    try:
        return [*map(_to_native if target is Dialect.NATIVE else _to_openai, messages)]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ApiError(400, "a message has content or a tool call of an unknown shape") from None


def _to_native(message: Message) -> Message:
    native = dict(message)
    if isinstance(parts := message.get("content"), list):
        native["content"] = "\n\n".join(part["text"] for part in parts if part["type"] == "text")
        if media := [_base64_of(part) for part in parts if part["type"] != "text"]:
            native["images"] = media
    native.setdefault("content", "")
    if "reasoning" in native:
        native["thinking"] = native.pop("reasoning")
    if calls := message.get("tool_calls"):
        native["tool_calls"] = [
            _with_arguments(call, json.loads(call["function"].get("arguments") or "{}"))
            for call in calls
        ]
    return native


def _to_openai(message: Message) -> Message:
    openai = {"content": ""} | message
    if images := openai.pop("images", None):
        # Ollama checks this prefix, and then judges the image by its bytes.
        urls = (f"data:image/png;base64,{image}" for image in images)
        openai["content"] = [
            {"type": "text", "text": openai["content"]},
            *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        ]
    for native_name, name in (("thinking", "reasoning"), ("tool_name", "name")):
        if native_name in openai:
            openai[name] = openai.pop(native_name)
    if calls := message.get("tool_calls"):
        openai["tool_calls"] = [
            {"type": "function"}
            | _with_arguments(call, json.dumps(call["function"].get("arguments", {})))
            for call in calls
        ]
    return openai


def _with_arguments(call: dict[str, Any], arguments: object) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _base64_of(part: dict[str, Any]) -> str:
    if part["type"] == "input_audio":
        return str(part["input_audio"]["data"])
    url = part["image_url"]["url"] if isinstance(part["image_url"], dict) else part["image_url"]
    return str(url.split("base64,", 1)[1])
