"""Sends a request to Ollama in a form that it refuses, where it would have cut the prompt.

Only its own routes can be told `truncate: false`. So a `/v1` request goes to one of those, and the
reply is put back in the client's dialect.
"""

import struct
from base64 import b64encode
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from app.protocol import routes
from app.protocol.codecs.anthropic_requests import effort
from app.protocol.codecs.base import TextCodec
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import ApiError
from app.protocol.frames import NDJSON
from app.protocol.replies import InvalidReply, ReportedError, error_text
from app.protocol.requests import Request, as_native, native_request
from app.protocol.servers import ServerInfo
from app.protocol.wire import encode
from app.upstream.responses import JsonResponse, Response, TranscodedStream

_MAX_REPLY = 256 * 2**20
_UNCUT = {"truncate": False}
_SCHEMAS = ("tools", "response_format", "text")
_TRANSLATED = {
    *("model", "messages", "prompt", "suffix", "input", "instructions", "system", *_SCHEMAS),
    *("stream", "stream_options", "reasoning", "reasoning_effort", "thinking", "output_config"),
    *("truncate", "truncation"),
}
_IGNORED_BY_OLLAMA = {
    *("tool_choice", "parallel_tool_calls", "n", "metadata", "user"),
    *("store", "include", "prompt_cache_key", "context_management"),
}

Send = Callable[[Request], Awaitable[Response]]


class CannotThink(Exception):
    """`/v1/messages` overlooks an effort that the model has no use for. `/api/chat` does not."""


async def send_uncut(request: Request, server: ServerInfo, send: Send, may_think: bool) -> Response:
    if request.route.is_native:
        is_said = request.json().get("truncate") is False
        return await send(request if is_said else request.overriding(_UNCUT))
    if request.route is routes.OPENAI_EMBED:
        return await _embed(request, send)
    try:
        body = as_native(request, server) | _UNCUT
    except ApiError:  # the server knows better what is wrong with it
        return await send(request)
    if may_think and request.route is routes.MESSAGES and (level := effort(request.json())):
        body["think"] = level
    is_whole = _translates_whole(request) and not request.uses_cloud
    return await (_generate if is_whole else _try_first)(request, body, send)


def _translates_whole(request: Request) -> bool:
    """Whether the request will mean the same. A field that is not known here may well not."""
    fields, codec = request.json(), request.route.codec
    assert issubclass(codec, TextCodec)
    tools, output = fields.get("tools", []), fields.get("output_config", {})
    return (
        not fields.keys() - _TRANSLATED - _IGNORED_BY_OLLAMA - codec.option_names.keys()
        and (isinstance(output, dict) and output.keys() <= {"effort"})
        and isinstance(tools, list)
        and all(isinstance(e, dict) and e.get("type") in (None, "function") for e in tools)
        and all(fields.get(name) == fields.as_sent.get(name) for name in _SCHEMAS)  # has no nulls
    )


async def _generate(request: Request, body: dict[str, Any], send: Send) -> Response:
    encoder = request.route.codec()
    assert isinstance(encoder, TextCodec)
    encoder.answering(request.json(), request.model, request.headers.get("x-request-id", ""))
    response = await send(native_request(body, request))
    if response.status == 200 and response.content_type == NDJSON:
        return TranscodedStream(response, encoder)
    reply = await _read(response)
    if response.status != 200:
        return _refusal(request, body, response.status, reply)
    if not (event := NativeCodec().decode_reply(reply)).is_last:
        raise ReportedError("prediction aborted, token repeat limit reached")  # as from 0.40
    return JsonResponse(encoder.encode_reply(event))


async def _try_first(request: Request, body: dict[str, Any], send: Send) -> Response:
    """For what cannot be translated. The server caches the prompt, and so reads it only once."""
    trial = body | {"stream": False, "options": body["options"] | {"num_predict": 1}}
    reply = await _read(response := await send(native_request(trial, request)))
    if response.status != 200:
        return _refusal(request, body, response.status, reply)
    return await send(request)


def _refusal(request: Request, body: dict[str, Any], status: int, reply: bytes) -> Response:
    asked_for_effort = request.route is routes.MESSAGES and body.get("think")
    if asked_for_effort and b"does not support thinking" in reply:
        raise CannotThink
    return _error(request, status, reply)


class _Vectors(msgspec.Struct):
    embeddings: list[msgspec.Raw]
    prompt_eval_count: int = 0


async def _embed(request: Request, send: Send) -> Response:
    fields = request.json().as_sent
    if (encoding := str(fields.get("encoding_format") or "float").lower()) not in (
        "float",
        "base64",
    ):
        return await send(request)
    body = {name: fields[name] for name in ("model", "input", "dimensions") if name in fields}
    headers = {k: v for k, v in request.headers.items() if k != "content-encoding"}
    reply = await _read(response := await send(Request.of(routes.EMBED, body | _UNCUT, headers)))
    if response.status != 200:
        return _error(request, response.status, reply)
    try:
        native = msgspec.json.decode(reply, type=_Vectors)
        vectors = [_packed(each) if encoding == "base64" else each for each in native.embeddings]
    except ValueError:
        raise InvalidReply from None
    data = [{"object": "embedding", "embedding": e, "index": i} for i, e in enumerate(vectors)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), native.prompt_eval_count)
    listed = {"object": "list", "data": data, "model": request.model, "usage": usage}
    return JsonResponse(msgspec.json.encode(listed))


def _packed(vector: msgspec.Raw) -> str:
    numbers = msgspec.json.decode(vector, type=list[float])
    return b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


async def _read(response: Response) -> bytes:
    with response:
        return await response.read_up_to(_MAX_REPLY)


def _error(request: Request, status: int, reply: bytes) -> Response:
    error, request_id = ApiError(status, error_text(reply)), request.headers.get("x-request-id", "")
    return JsonResponse(encode(request.route.codec.error(error, request_id)), status)
