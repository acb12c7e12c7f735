"""The error that reaches a client."""

from enum import StrEnum
from typing import Any

REPEATED_ITSELF = "Ollama stopped the answer because the model kept repeating one token"


class ErrorCode(StrEnum):
    """The causes that a program may treat differently from others of the same status."""

    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    BUFFERS_FULL = "buffers_full"
    QUOTA_SPENT = "quota_spent"
    CONTEXT_EXCEEDED = "context_length_exceeded"


class ApiError(Exception):
    """A refusal or failure, to be told to the client in its own dialect.

    `detail` is for the client alone: it quotes a backend, which may quote the prompt.
    `backend_error` is a backend's whole reply in that dialect, to be passed on as it is.
    """

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str = "",
        detail: str = "",
        retry_after: int = 2,
        backend_error: dict[str, Any] | None = None,
    ):
        super().__init__(f"{message}: {detail}" if detail else message)
        self.status = status
        self.code = code
        self.loggable = message
        self.backend_error = backend_error
        self._detail = detail
        self.headers = {"retry-after": str(retry_after)} if status in (429, 503) else {}
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"
        if code:
            self.headers["x-corral-error"] = code

    def within(self, place: str, status: int) -> "ApiError":
        """The same error, as part of a larger piece of work."""
        return ApiError(status, f"{place}: {self.loggable}", code=self.code, detail=self._detail)
