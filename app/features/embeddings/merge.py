"""Joins the replies to a call's pieces into the one that a single server would have given."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec

from app.protocol.errors import ApiError

_SUMMED = ("prompt_eval_count", "prompt_tokens", "total_tokens")

Fields = dict[str, msgspec.Raw]
"""Vectors stay as bytes: that is quicker, and keeps each digit."""


def merge(replies: Sequence[bytes], texts: int, seconds: float) -> bytes:
    """`replies` are in the order of the texts."""
    try:
        pieces = [msgspec.json.decode(reply, type=Fields) for reply in replies]
        merged: dict[str, Any] = {**pieces[0], **_sums(pieces)}
        if "data" in merged:
            data = (msgspec.json.decode(each["data"], type=list[Fields]) for each in pieces)
            items = chain.from_iterable(sorted(each, key=_index) for each in data)
            vectors: list[Any] = [{**item, "index": index} for index, item in enumerate(items)]
            merged["data"] = vectors
        else:
            lists = (
                msgspec.json.decode(each["embeddings"], type=list[msgspec.Raw]) for each in pieces
            )
            vectors = merged["embeddings"] = [vector for each in lists for vector in each]
        if usages := [msgspec.json.decode(e, type=Fields) for e in _given("usage", pieces)]:
            merged["usage"] = {**usages[0], **_sums(usages)}
    except (ValueError, KeyError):
        raise ApiError(502, "a backend's reply has no vectors in it") from None
    if len(vectors) != texts:
        raise ApiError(502, f"the backends gave {len(vectors)} vectors for {texts} texts")
    if "total_duration" in merged:
        merged["total_duration"] = round(seconds * 1e9)
    return msgspec.json.encode(merged)


def _index(item: Fields) -> int:
    """OpenAI's API numbers its vectors, and need not list them in order."""
    return int(bytes(item.get("index", b"0")))


def _sums(pieces: Sequence[Fields]) -> dict[str, int]:
    counts = {name: _given(name, pieces) for name in _SUMMED}
    return {name: sum(map(int, given)) for name, given in counts.items() if given}


def _given(name: str, pieces: Sequence[Fields]) -> list[bytes]:
    """A server that does not count may say null, or nothing."""
    values = (bytes(each[name]) for each in pieces if name in each)
    return [each for each in values if each != b"null"]
