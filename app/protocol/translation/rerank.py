"""Reranking, as Cohere's clients ask for it and as llama.cpp, vLLM and SGLang answer."""

from secrets import token_hex
from typing import Any

import msgspec

from app.protocol.codecs.base import Fields
from app.protocol.errors import ApiError
from app.protocol.replies import InvalidReply
from app.protocol.wire import encode

PATH = "/v1/rerank"
"""The one that they all have."""
ADVICE = "reranking needs `llama-server --reranking`, vLLM or SGLang as a backend, with the model"
_UNHEEDED = ("rank_fields", "max_chunks_per_doc", "max_tokens_per_doc")
_OWN = ("top_n", "return_documents", *_UNHEEDED)


class _Result(msgspec.Struct):
    index: int
    relevance_score: float | None = None
    score: float | None = None


class _Reply(msgspec.Struct):
    results: list[_Result]
    usage: dict[str, int | None] | None = None


def request(fields: Fields) -> dict[str, Any]:
    """It asks for every score, since servers differ on `top_n`."""
    if not isinstance(fields.get("query"), str):
        raise ApiError(400, "query must be a string")
    if type(top_n := fields.get("top_n", 1)) is not int or top_n < 0:
        raise ApiError(400, "top_n must be a whole number")
    return {name: fields[name] for name in fields if name not in _OWN} | {
        "documents": _texts(fields)
    }


def ignored(fields: Fields) -> list[str]:
    return [name for name in _UNHEEDED if name in fields]


def reply(body: bytes, fields: Fields) -> bytes:
    try:
        said = msgspec.json.decode(body, type=_Reply | list[_Result])  # SGLang gives a bare list
    except (ValueError, RecursionError):
        raise InvalidReply from None
    given, usage = (said.results, said.usage or {}) if isinstance(said, _Reply) else (said, {})
    scores: dict[int, Any] = {
        e.index: e.score if e.relevance_score is None else e.relevance_score for e in given
    }
    texts = _texts(fields)
    if sorted(scores) != [*range(len(texts))] or None in scores.values():
        raise InvalidReply
    best = sorted(scores, key=lambda index: (-scores[index], index))[: fields.get("top_n") or None]
    results: list[dict[str, Any]] = [
        {"index": index, "relevance_score": scores[index]} for index in best
    ]
    for result in results if fields.get("return_documents") else ():
        result["document"] = {"text": texts[result["index"]]}
    tokens = usage.get("prompt_tokens") or usage.get("total_tokens") or 0
    counts = {"prompt_tokens": tokens, "total_tokens": tokens}
    envelope = {"id": token_hex(8), "model": fields["model"]}
    return encode(envelope | {"results": results, "usage": counts})


def _texts(fields: Fields) -> list[str]:
    documents = fields.get("documents")
    given = documents if isinstance(documents, list) else [None]
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in given]
    if not all(isinstance(each, str) for each in texts):
        raise ApiError(400, "documents must be a list of strings, or of objects with a `text`")
    return texts
