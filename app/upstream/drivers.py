"""Gives each backend the driver that knows how to talk to it."""

from typing import TypeVar

from app.protocol.servers import ServerInfo
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.upstream.client import Client
from app.upstream.driver import Driver
from app.upstream.errors import OtherKind
from app.upstream.llama_cpp import LlamaCppDriver
from app.upstream.llama_router import LlamaRouterDriver
from app.upstream.ollama import OllamaDriver
from app.upstream.openai import OpenAIDriver

# In the order in which they are tried, since the others also speak OpenAI's API.
_DRIVERS = (OllamaDriver, LlamaCppDriver, LlamaRouterDriver, OpenAIDriver)
_BY_KIND = {driver.kind: driver for driver in reversed(_DRIVERS)}
D = TypeVar("D", bound=Driver)


class Drivers:
    def __init__(self, client: Client, settings: SettingsRef):
        self._client = client
        self._settings = settings
        self._cannot_think: set[str] = set()
        """The builds that have refused to think."""

    def of(self, backend: Backend) -> Driver:
        server = backend.server
        return self._make(LlamaRouterDriver if server.is_router else _BY_KIND[server.kind], backend)

    def ollama(self, backend: Backend) -> OllamaDriver:
        return self._make(OllamaDriver, backend)

    def llama_cpp(self, backend: Backend) -> LlamaCppDriver:
        return self._make(LlamaCppDriver, backend)

    async def identify(self, backend: Backend) -> tuple[Driver, ServerInfo]:
        """Raises UpstreamError. If it is of no kind, that is the error of the likeliest."""
        errors, settings = [], backend.settings
        guesses: list[tuple[type[Driver], bool]] = [(each, False) for each in _DRIVERS]
        if settings.without_v1 is not settings:
            guesses.insert(0, (OllamaDriver, True))
        for make, is_under_v1 in guesses:
            if settings.kind in ("auto", make.kind):
                driver = self._make(make, backend)
                driver.is_under_v1 = is_under_v1
                try:
                    return driver, await driver.describe()
                except OtherKind as error:
                    errors.append(error)
        raise next((each for each in errors if each.needs_credentials), errors[0])

    def _make(self, kind: type[D], backend: Backend) -> D:
        return kind(backend, self._client, self._settings, self._cannot_think)
