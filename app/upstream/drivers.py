"""Gives each backend the driver that knows how to talk to it."""

from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.upstream.client import Client
from app.upstream.ollama import OllamaDriver


class Drivers:
    def __init__(self, client: Client, settings: SettingsRef):
        self._client = client
        self._settings = settings

    def of(self, backend: Backend) -> OllamaDriver:
        return OllamaDriver(backend, self._client, self._settings)
