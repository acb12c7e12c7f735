"""The API families that Ollama speaks, and how each one reports an error."""

import json
from enum import Enum
from typing import Any

from app.errors import ApiError

_OPENAI_TYPES = {400: "invalid_request_error", 404: "not_found_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Dialect(Enum):
    NATIVE = "native"
    OPENAI = "openai"
    RESPONSES = "responses"
    ANTHROPIC = "anthropic"

    def error_body(self, error: ApiError, request_id: str) -> bytes:
        return encode(self._describe(error, request_id))

    def error_frame(self, error: ApiError, request_id: str) -> bytes:
        """The last frame of a broken stream, in the form that makes each client raise."""
        described = self._describe(error, request_id)
        if self is Dialect.RESPONSES:
            # The API defines a flat event, but its Python client raises only on a nested error.
            described |= {"type": "error", "code": "server_error", "message": str(error)}
        named = self in (Dialect.RESPONSES, Dialect.ANTHROPIC)
        return (b"event: error\n" if named else b"") + self.frame(described)

    def frame(self, value: object) -> bytes:
        if self is Dialect.NATIVE:
            return encode(value) + b"\n"
        return b"data: " + encode(value) + b"\n\n"

    def _describe(self, error: ApiError, request_id: str) -> dict[str, Any]:
        message = str(error)
        if self is Dialect.NATIVE:
            return {"error": message}
        if self is Dialect.ANTHROPIC:
            kind = _ANTHROPIC_TYPES.get(error.status, "api_error")
            return {
                "type": "error",
                "error": {"type": kind, "message": message},
                "request_id": request_id,
            }
        kind = _OPENAI_TYPES.get(error.status, "api_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def encode(value: object) -> bytes:
    """ASCII JSON, which can carry even a lone surrogate from a client."""
    return json.dumps(value, separators=(",", ":")).encode()
