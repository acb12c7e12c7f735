"""The error that reaches a client."""


class ApiError(Exception):
    """A refusal or failure, to be told to the client in its own dialect.

    `detail` is for the client alone: it quotes a backend, which may quote the prompt.
    """

    def __init__(self, status: int, message: str, *, detail: str = "", retry_after: int = 2):
        super().__init__(f"{message}: {detail}" if detail else message)
        self.status = status
        self.loggable = message
        self.headers = {"retry-after": str(retry_after)} if status in (429, 503) else {}
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"
