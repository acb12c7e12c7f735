"""The error that reaches a client."""

REPEATED_ITSELF = "Ollama stopped the answer because the model kept repeating one token"


class ApiError(Exception):
    """A refusal or failure, to be told to the client in its own dialect.

    `detail` is for the client alone: it quotes a backend, which may quote the prompt.
    """

    def __init__(self, status: int, message: str, *, detail: str = "", retry_after: int = 2):
        super().__init__(f"{message}: {detail}" if detail else message)
        self.status = status
        self.loggable = message
        self._detail = detail
        self.headers = {"retry-after": str(retry_after)} if status in (429, 503) else {}
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"

    def within(self, place: str) -> "ApiError":
        return ApiError(self.status, f"{place}: {self.loggable}", detail=self._detail)
