"""The kinds of server that can be a backend."""

from enum import StrEnum
from typing import NamedTuple

from app.protocol.inventory import is_at_least

OLD_OLLAMA = "Ollama before 0.30"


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
    is_router: bool = False
    """A llama.cpp that loads its models on demand."""
    max_models: int = 0
    """If it evicts a model even in mid-answer: how many it keeps loaded."""
    is_under_v1: bool = False
    """The `/v1` that ends its address is a proxy's prefix, and not the start of OpenAI's paths."""

    @property
    def is_ollama(self) -> bool:
        return self.kind is ServerKind.OLLAMA

    @property
    def generation(self) -> str:
        """Servers that differ in this make other tokens, prompts or vectors from one model file."""
        if not self.is_ollama:
            return str(ServerInfo(self.kind))
        if not is_at_least(self.version, 0, 30):
            return OLD_OLLAMA
        return "Ollama from 0.40" if is_at_least(self.version, 0, 40) else "Ollama 0.30 to 0.39"

    @property
    def can_render(self) -> bool:
        """Whether it can show the prompt that a request makes, which continuing an answer needs."""
        if self.is_ollama:
            return is_at_least(self.version, 0, 11, 5)
        return self.kind is ServerKind.LLAMA_CPP

    def __str__(self) -> str:
        name = {ServerKind.OLLAMA: "Ollama", ServerKind.OPENAI: "OpenAI-compatible"}
        return f"{name.get(self.kind, self.kind)} {self.version}".strip()
