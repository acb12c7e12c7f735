"""Fingerprints by which a conversation's next turn is recognised, with no text kept."""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

from msgspec import Struct

_TURNS_KEPT = 32
_LONG_SYSTEM_PROMPT = 1000


class Prompt(Struct, frozen=True):
    size: int = 0
    """In characters, which stand in for tokens."""
    prefixes: Mapping[int, int] = {}
    """The fingerprint and size of the messages up to each of the latest ones."""
    prefix_hashes: tuple[int, ...] = ()
    """The prefixes that only this conversation has: never a system prompt alone."""
    is_dialogue: bool = False
    """The model has spoken in it before, so another turn is likely."""
    is_streamed: bool = False
    """Someone is watching the answer, unlike a chat application's request for a title."""
    system_hash: int = 0
    """The prefix that other conversations may share, if it is long enough to matter."""


def fingerprint(fields: Mapping[str, Any], is_streamed: bool = False) -> Prompt:
    preamble = _text_of(fields.get("system") or fields.get("instructions") or "")
    messages = fields.get("messages") or fields.get("input") or fields.get("prompt")
    if not isinstance(messages, list):
        messages = [{"role": "user", "content": messages}]

    prefix_hash, size = crc32(_bytes_of(preamble)), len(preamble)
    if tools := fields.get("tools"):  # a coding agent's are most of its prompt
        described = str(tools)
        prefix_hash, size = crc32(_bytes_of(described), prefix_hash), size + len(described)
    prefixes = []
    is_dialogue, system = False, (prefix_hash, size)
    for message in messages:
        role = message.get("role") if isinstance(message, dict) else None
        text = _text_of(message)
        prefix_hash, size = crc32(_bytes_of(f"{role}\0{text}\0"), prefix_hash), size + len(text)
        prefixes.append((prefix_hash, size))
        is_dialogue = is_dialogue or role == "assistant"
        if len(prefixes) == 1 and role in ("system", "developer") and len(messages) > 1:
            system = prefixes[0]

    # Clients edit or decorate the last message, so a dialogue is also known without it.
    prefix_hashes = tuple(dict(prefixes[-2 if is_dialogue else -1 :]))
    kept, is_long = dict(prefixes[-_TURNS_KEPT:]), system[1] >= _LONG_SYSTEM_PROMPT
    kept |= [system] * is_long
    return Prompt(size, kept, prefix_hashes, is_dialogue, is_streamed, system[0] * is_long)


def text_size(fields: Mapping[str, Any]) -> int:
    """Of a request for vectors, or to rerank."""
    texts = fields.get("input") or fields.get("prompt") or fields.get("documents")
    texts = texts if isinstance(texts, list) else [texts]
    return sum(len(each) for each in texts if isinstance(each, str))


def _text_of(value: object, depth: int = 4) -> str:
    """The words of a message in any dialect, whether a string or nested parts."""
    while depth and not isinstance(value, str):
        depth -= 1
        if isinstance(value, dict):
            value = value.get("content") or value.get("text") or value.get("output")
        elif not isinstance(value, list):
            break
        elif len(value) == 1:  # as in most of an agent's hundreds of messages
            value = value[0]
        else:
            return "".join([_text_of(part, depth) for part in value])
    return value if isinstance(value, str) else ""


def _bytes_of(text: str) -> bytes:
    return text.encode(errors="replace")
