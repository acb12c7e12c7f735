"""The kinds of server that can be a backend."""

from enum import StrEnum
from typing import NamedTuple

from app.protocol.inventory import is_at_least


class ServerKind(StrEnum):
    OLLAMA = "ollama"
    LLAMA_CPP = "llama.cpp"
    OPENAI = "openai"


class ServerInfo(NamedTuple):
    """What a probe finds. A change to any of it means that the server has restarted."""

    kind: ServerKind = ServerKind.OLLAMA
    version: str = ""
    slots: int | None = None
    """If it says how many requests it runs at once."""
    saves_slots: bool = False
    weights: str = ""
    """The digest of its model, if it has only one."""
    instance: str = ""
    """Differs after a restart, if the server gives any sign of one."""

    @property
    def is_ollama(self) -> bool:
        return self.kind is ServerKind.OLLAMA

    @property
    def can_render(self) -> bool:
        """Whether it can show the prompt that a request makes, which continuing an answer needs."""
        if self.is_ollama:
            return is_at_least(self.version, 0, 11, 5)
        return self.kind is ServerKind.LLAMA_CPP

    def __str__(self) -> str:
        name = {ServerKind.OLLAMA: "Ollama", ServerKind.OPENAI: "OpenAI-compatible"}
        return f"{name.get(self.kind, self.kind)} {self.version}".strip()
