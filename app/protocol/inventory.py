"""The entries of `/api/tags` and `/api/ps`, read without trusting their shape."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from app.protocol.names import namespace_of, parse_name
from app.protocol.replies import InvalidReply

_MODELFILE_BYTES = 2**17
_FOR_EVER = 365 * 86400


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    digest: str
    size: int
    stamp: float
    """When it was modified or, if loaded, when it expires."""
    context_length: int | None
    is_remote: bool
    entry: dict[str, Any]
    """As the backend sent it, unknown fields included."""
    served_as: str = ""
    """The backend's own name for it, if that is not `name`."""
    served_by: str = ""
    """For a server that is not Ollama: `llamacpp`, `vllm`, `sglang`, or what else it says."""

    @property
    def capabilities(self) -> list[str]:
        """Empty from Ollama before 0.30."""
        return said if isinstance(said := self.entry.get("capabilities"), list) else []

    @property
    def engine(self) -> str:
        """One version of a model can have a build, and so a digest, for each engine."""
        details = self.details
        usual = "mlx" if details.get("format") == "safetensors" else "ggml"
        return str(details.get("runner") or self.entry.get("runner") or usual)

    @property
    def is_on_gpu(self) -> bool | None:
        """Of a loaded model. None if the server does not say."""
        return bool(self.entry["size_vram"]) if "size_vram" in self.entry else None

    @property
    def details(self) -> dict[str, Any]:
        return details if isinstance(details := self.entry.get("details"), dict) else {}

    def never_expires(self, date: float) -> bool:
        return self.stamp >= date + _FOR_EVER

    def is_like(self, other: "ModelInfo") -> bool:
        """Whether the two may differ only in their Modelfiles."""
        is_same_family = self.details.get("family") == other.details.get("family")
        return is_same_family and abs(self.size - other.size) < _MODELFILE_BYTES

    def completed_by(self, other: "ModelInfo") -> "ModelInfo":
        """With the fields that only a newer server lists, such as `capabilities`."""
        details = {"details": other.details | self.details} if other.details else {}
        return replace(self, entry=other.entry | self.entry | details)

    def renamed(self, name: str) -> "ModelInfo":
        tagged = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
        entry = self.entry | {"name": tagged, "model": tagged}
        return replace(self, name=tagged, entry=entry, served_as=self.served_as or self.name)

    def as_native(self) -> dict[str, Any]:
        return self.entry | {"digest": self.digest.ljust(12, "0")}  # `ollama list` panics on less

    def as_openai(self) -> dict[str, Any]:
        owner = namespace_of(self.name)
        return {"id": self.name, "object": "model", "created": int(self.stamp), "owned_by": owner}


class _Listing(msgspec.Struct):
    models: list[Any] | None


class _Version(msgspec.Struct):
    version: str


def read_listing(body: bytes) -> dict[str, ModelInfo]:
    """By model key. An entry with no usable name is left out."""
    try:
        entries = msgspec.json.decode(body, type=_Listing).models or []
    except (ValueError, RecursionError):
        raise InvalidReply from None
    listing = {}
    for entry in entries:
        try:
            name = entry.get("model") or entry["name"]
            listing[parse_name(name).key] = _read_entry(name, entry)
        except (AttributeError, KeyError, TypeError, ValueError):
            continue
    return listing


def read_version(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Version).version[:64]
    except (ValueError, RecursionError):
        raise InvalidReply from None


def version_order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)[:3]]


@lru_cache(maxsize=256)
def is_at_least(version: str, *release: int) -> bool:
    """A build from source says 0.0.0, and is taken to be new."""
    order = version_order(version)
    return not any(order) or order >= [*release]


def _read_entry(name: str, entry: dict[str, Any]) -> ModelInfo:
    size, context = entry.get("size"), entry.get("context_length")
    try:
        stamp = datetime.fromisoformat(entry.get("expires_at") or entry["modified_at"]).timestamp()
    except (KeyError, TypeError, ValueError, OverflowError):
        stamp = 0
    return ModelInfo(
        name=name,
        digest=str(entry.get("digest") or ""),
        size=size if isinstance(size, int) and 0 < size < 2**63 else 1,
        stamp=stamp,
        context_length=context if isinstance(context, int) else None,
        is_remote=bool(entry.get("remote_host")),
        entry=entry,
    )


Listing = dict[str, ModelInfo]
"""By the key of each model's name."""
