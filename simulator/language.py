"""The simulated model's answers. They depend only on the prompt, so that tests can predict them."""

from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

_ANSWER_STARTS = "<|assistant|>"
_WORDS = (
    *("this", "is", "a", "simulated", "answer", "from", "no", "real", "model"),
    *("café", "naïve", "日本"),
)


def render(messages: Iterable[dict[str, Any]]) -> str:
    turns = (f"<|{each.get('role')}|>{_text(each.get('content'))}\n" for each in messages)
    return "".join(turns) + _ANSWER_STARTS


def answer(prompt: str, length: int) -> Iterator[str]:
    """The tokens that follow a rendered prompt, which may already hold the first of them."""
    question, marker, so_far = prompt.rpartition(_ANSWER_STARTS)
    if not marker:
        question, so_far = prompt, ""
    seed = crc32(question.encode(errors="replace")) % 1000
    return (
        f"{' ' if index else ''}{_WORDS[index % len(_WORDS)]}{seed + index}"
        for index in range(len(so_far.split()), length)
    )


def answer_to(question: str, length: int = 12) -> str:
    return "".join(answer(render([{"role": "user", "content": question}]), length))


def tokenize(text: str) -> list[str]:
    return text.replace("|>", "|> ").split()


def embed(text: str) -> list[float]:
    return [crc32(f"{axis}{text}".encode(errors="replace")) / 2**32 for axis in range(8)]


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return str(content or "")
