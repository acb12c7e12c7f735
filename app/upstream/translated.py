"""Sends a `/v1` request for text to one of Ollama's own routes, and puts the reply back."""

from collections.abc import Awaitable, Callable
from typing import Any

from app.protocol import routes
from app.protocol.codecs.anthropic_requests import effort
from app.protocol.codecs.base import TextCodec
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import ApiError
from app.protocol.faults import REPEAT_LIMIT
from app.protocol.frames import NDJSON
from app.protocol.replies import ReportedError, error_text
from app.protocol.requests import Request, as_native, native_request
from app.protocol.servers import ServerInfo
from app.protocol.wire import encode
from app.upstream.responses import MAX_REPLY, JsonResponse, Response, TranscodedStream

Send = Callable[[Request], Awaitable[Response]]


class CannotThink(Exception):
    """`/v1/messages` overlooks an effort that the model has no use for. `/api/chat` does not."""


def native_body(request: Request, server: ServerInfo, may_think: bool) -> dict[str, Any]:
    body = as_native(request, server)
    if may_think and request.route is routes.MESSAGES and (level := effort(request.json())):
        body["think"] = level
    return body


async def send_translated(request: Request, body: dict[str, Any], send: Send) -> Response:
    encoder = request.route.codec()
    assert isinstance(encoder, TextCodec)
    encoder.answering(request.json(), request.model, request.headers.get("x-request-id", ""))
    response = await send(native_request(body, request))
    if response.status == 200 and response.content_type == NDJSON:
        return TranscodedStream(response, encoder)
    reply = await read_whole(response)
    if response.status != 200:
        return refusal(request, body, response.status, reply)
    if not (event := NativeCodec().decode_reply(reply)).is_last:
        raise ReportedError(REPEAT_LIMIT)
    return JsonResponse(encoder.encode_reply(event))


def refusal(request: Request, body: dict[str, Any], status: int, reply: bytes) -> Response:
    """The server's answer to `body`, in the request's dialect."""
    asked_for_effort = request.route is routes.MESSAGES and body.get("think")
    if asked_for_effort and b"does not support thinking" in reply:
        raise CannotThink
    error, request_id = ApiError(status, error_text(reply)), request.headers.get("x-request-id", "")
    return JsonResponse(encode(request.route.codec.error(error, request_id)), status)


async def read_whole(response: Response) -> bytes:
    with response:
        return await response.read_up_to(MAX_REPLY)
