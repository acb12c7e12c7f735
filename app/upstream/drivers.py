"""Gives each backend the driver that knows how to talk to it."""

from app.protocol.servers import ServerInfo
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.upstream.client import Client
from app.upstream.driver import Driver
from app.upstream.errors import OtherKind
from app.upstream.llama_cpp import LlamaCppDriver
from app.upstream.ollama import OllamaDriver
from app.upstream.openai import OpenAIDriver

# In the order in which they are tried, since the first two also speak OpenAI's API.
_BY_KIND = {driver.kind: driver for driver in (OllamaDriver, LlamaCppDriver, OpenAIDriver)}


class Drivers:
    def __init__(self, client: Client, settings: SettingsRef):
        self._client = client
        self._settings = settings
        self._cannot_think: set[tuple[str, str]] = set()
        """The digests that have refused to think, each with its server's version."""

    def of(self, backend: Backend) -> Driver:
        return _BY_KIND[backend.server.kind](
            backend, self._client, self._settings, self._cannot_think
        )

    def ollama(self, backend: Backend) -> OllamaDriver:
        return OllamaDriver(backend, self._client, self._settings, self._cannot_think)

    def llama_cpp(self, backend: Backend) -> LlamaCppDriver:
        return LlamaCppDriver(backend, self._client, self._settings, self._cannot_think)

    async def identify(self, backend: Backend) -> tuple[Driver, ServerInfo]:
        """Raises UpstreamError. If it is of no kind, that is the error of the likeliest."""
        errors = []
        for kind, make in _BY_KIND.items():
            if backend.settings.kind in ("auto", kind):
                driver = make(backend, self._client, self._settings, self._cannot_think)
                try:
                    return driver, await driver.describe()
                except OtherKind as error:
                    errors.append(error)
        raise next((each for each in errors if each.needs_credentials), errors[0])
