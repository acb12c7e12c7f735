"""Anthropic's messages: named events, in numbered content blocks."""

from typing import Any

from app.errors import ApiError
from app.ollama.codecs.base import Codec, Event, event_data, text_in
from app.ollama.replies import ReportedError, message_of, read_line, v1_usage

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicCodec(Codec):
    dialect = "anthropic"

    @classmethod
    def error(cls, error: ApiError, request_id: str) -> dict[str, Any]:
        described = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": str(error)}
        return {"type": "error", "error": described, "request_id": request_id}

    @classmethod
    def error_frame(cls, error: ApiError, request_id: str) -> bytes:
        return b"event: error\n" + super().error_frame(error, request_id)

    def _decode(self, frame: bytes) -> Event:
        if not (data := event_data(frame)):
            return Event()
        value = read_line(data)
        if value.get("type") == "error":
            raise ReportedError(message_of(value))
        delta = value.get("delta") or {}
        return Event(
            text_in(delta.get("text")),
            text_in(delta.get("thinking")),
            is_opaque="partial_json" in delta,
            usage=v1_usage(value["usage"]) if value.get("usage") else None,
            is_last=value.get("type") == "message_stop",
        )
