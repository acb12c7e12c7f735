"""Model names, read as Ollama reads them."""

import re
from collections.abc import Collection
from contextlib import suppress
from enum import Enum
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import NamedTuple

_NAME = re.compile(
    r"""(?:
          (?: (?:[^/]*://)? (?P<host>\w[\w.:-]{0,349}) / )?
          (?P<namespace>\w[\w-]{0,79}) /
        )?
        (?P<model>\w[\w.-]{0,95})
        (?: : (?P<tag>\w[\w.-]{0,79}) )?""",
    re.ASCII | re.VERBOSE,
)
_DEFAULT_HOST = "registry.ollama.ai"
_DEFAULT_NAMESPACE = "library"
_LONGEST = 1000


TEMPORARY = "corral-sync-"
"""Begins the namespace of the names that a model has while it is being copied."""
_TEMPORARY_NAME = re.compile(rf"[^/]+/{TEMPORARY}[0-9a-f]{{32}}/model:latest")


class Source(Enum):
    ANY = "any"
    LOCAL = "local"
    CLOUD = "cloud"


class ModelName(NamedTuple):
    key: str
    """One spelling for all that name this model: as listings show it, in lower case."""
    source: Source


@lru_cache(maxsize=4096)
def parse_name(text: str) -> ModelName:
    """Raises ValueError for a name that Ollama would refuse."""
    if len(text) > _LONGEST:
        raise ValueError("invalid model name")
    base, source = _split_source(text.strip())
    if source is not Source.ANY and _split_source(base)[1] is not Source.ANY:
        raise ValueError("use either :local or :cloud, not both")
    match = _NAME.fullmatch(base)
    if not match:
        raise ValueError("invalid model name")
    host, namespace, model, tag = (part.lower() for part in match.groups(""))
    key = f"{model}:{tag or 'latest'}"
    if host not in ("", _DEFAULT_HOST):
        key = f"{host}/{namespace}/{key}"
    elif namespace not in ("", _DEFAULT_NAMESPACE):
        key = f"{namespace}/{key}"
    return ModelName(key + "-cloud" if source is Source.CLOUD else key, source)


def usable_name(text: str) -> str:
    """A name that Ollama's clients accept, for a model that another server calls by any text."""
    with suppress(ValueError):
        if parse_name(text).source is Source.ANY and not text.lower().endswith(".gguf"):
            return text
    file = re.sub(r"(?i)\.gguf$", "", PureWindowsPath(text).name)
    return re.sub(r"[^\w.]+", "-", file, flags=re.ASCII).strip("-.")[:96] or "model"


def is_cloud(text: str) -> bool:
    return _split_source(text.strip())[1] is Source.CLOUD


def is_temporary(key: str) -> bool:
    return _TEMPORARY_NAME.fullmatch(key) is not None


def namespace_of(listed_name: str) -> str:
    *prefix, _ = listed_name.split("/")
    return prefix[-1] if prefix else _DEFAULT_NAMESPACE


def matches(key: str, globs: Collection[str]) -> bool:
    """A glob with no tag means `:latest`, as a name with no tag does."""
    if "*" in globs:
        return True
    untagged = key.removesuffix(":latest")
    return any(
        fnmatchcase(key, glob.lower()) or fnmatchcase(untagged, glob.lower()) for glob in globs
    )


def _split_source(text: str) -> tuple[str, Source]:
    base, colon, suffix = text.rpartition(":")
    suffix = suffix.strip().lower()
    if colon and suffix in ("local", "cloud"):
        return base, Source(suffix)
    if colon and suffix.endswith("-cloud") and "/" not in suffix:
        return f"{base}:{suffix.removesuffix('-cloud')}", Source.CLOUD
    return text, Source.ANY
