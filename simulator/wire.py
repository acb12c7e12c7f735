"""Request bodies, names and errors, as the real server treats them."""

import json
from typing import Any

from aiohttp import web


class Refusal(Exception):
    def __init__(self, status: int, message: str):
        super().__init__(message)
        self.status = status


def wrapped_refusal(message: str) -> Refusal:
    """From 0.30, Ollama passes on the whole of llama-server's error as its own text."""
    error = {"code": 400, "message": message, "type": "invalid_request_error"}
    return Refusal(400, dump({"error": error}).decode())


def read_json(raw: bytes) -> dict[str, Any]:
    text = raw.decode(errors="replace").strip()
    if not text:
        raise Refusal(400, "missing request body")
    objects: list[list[tuple[str, Any]]] = []

    def keep(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        objects.append(pairs)
        return dict(pairs)

    try:
        json.JSONDecoder(object_pairs_hook=keep).raw_decode(text)[0].items()
    except (ValueError, AttributeError):
        raise Refusal(400, "unexpected EOF") from None
    return {key.lower(): value for key, value in objects[-1] if value is not None}


def full_name(name: str) -> str:
    name = name.strip().lower().removesuffix(":local").removeprefix("https://")
    name = name.removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


def data(value: object) -> bytes:
    return b"data: " + dump(value) + b"\n\n"


def event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + data({"type": kind, **fields})


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=dump(value), content_type="application/json")


def cut(request: web.BaseRequest) -> web.Response:
    """Closes the connection as a killed server's would be."""
    if request.transport:
        request.transport.close()
    return web.Response()
