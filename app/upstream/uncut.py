"""Sends a request to Ollama in a form that it refuses, where it would have cut the prompt.

Only its own routes can be told `truncate: false`. So a `/v1` request goes to one of those, and the
reply is put back in the client's dialect.
"""

import struct
from base64 import b64encode
from typing import Any

import msgspec

from app.protocol import routes
from app.protocol.errors import ApiError
from app.protocol.replies import InvalidReply
from app.protocol.requests import Request, native_request
from app.protocol.servers import ServerInfo
from app.protocol.v1_fields import needs_translation, translates_whole
from app.upstream.responses import JsonResponse, Response
from app.upstream.translated import Send, native_body, read_whole, refusal, send_translated

_UNCUT = {"truncate": False}


async def send_uncut(request: Request, server: ServerInfo, send: Send, may_think: bool) -> Response:
    if request.route.is_native:
        is_said = request.json().get("truncate") is False
        return await send(request if is_said else request.overriding(_UNCUT))
    if request.route is routes.OPENAI_EMBED:
        return await _embed(request, send)
    try:
        body = native_body(request, server, may_think) | _UNCUT
    except ApiError:
        if needs_translation(request):
            raise
        return await send(request)  # the server knows better what is wrong with it
    is_whole = needs_translation(request) or (translates_whole(request) and not request.uses_cloud)
    return await (send_translated if is_whole else _try_first)(request, body, send)


async def _try_first(request: Request, body: dict[str, Any], send: Send) -> Response:
    """For what cannot be translated. The server caches the prompt, and so reads it only once."""
    trial = body | {"stream": False, "options": body["options"] | {"num_predict": 1}}
    reply = await read_whole(response := await send(native_request(trial, request)))
    if response.status != 200:
        return refusal(request, body, response.status, reply)
    return await send(request)


class _Vectors(msgspec.Struct):
    embeddings: list[msgspec.Raw]
    prompt_eval_count: int = 0


async def _embed(request: Request, send: Send) -> Response:
    fields = request.json().as_sent
    encoding = str(fields.get("encoding_format") or "float").lower()
    if encoding not in ("float", "base64"):
        return await send(request)
    body = {name: fields[name] for name in ("model", "input", "dimensions") if name in fields}
    response = await send(Request.of(routes.EMBED, body | _UNCUT, request.plain_headers))
    reply = await read_whole(response)
    if response.status != 200:
        return refusal(request, body, response.status, reply)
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
