"""The simulated model's answers. They depend only on the prompt, so that tests can predict them."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Literal, NamedTuple
from zlib import crc32

CALL_A_TOOL = "use a tool"
"""A question with these words gets a call to the first tool, after the answer's text."""

_BARE_ANSWER = re.compile(r"this\d+( \S+\d)*\Z")
_ASKED_LENGTH = re.compile(r"in (\d+) words")
_SIGNATURE = re.compile(r"#([0-9a-f]{6})")
_IMAGE_MARK = re.compile(r"\[img-\d+\]")
_TOKENS_AN_IMAGE = 600
_ANSWER_STARTS = "<|assistant|>"
_WORDS = (
    *("this", "is", "a", "simulated", "answer", "from", "no", "real", "model"),
    *("café", "naïve", "日本"),
)


class Token(NamedTuple):
    kind: Literal["thought", "text", "call"]
    text: str
    """For a call, the tool's name."""


def render(
    messages: Sequence[dict[str, Any]],
    tools: Sequence[str] = (),
    thinks: bool = False,
    leaves_open: bool = False,
) -> str:
    prompt, images = "".join(f"<|tool {name}|>" for name in tools), count()
    for message in messages:
        marks = "".join(f"[img-{next(images)}]" for _ in _images(message))
        is_last_answer = message is messages[-1] and message.get("role") == "assistant"
        thought = f"<think>{message.get('thinking', '')}</think>" * (thinks and is_last_answer)
        prompt += f"<|{message.get('role')}|>{thought}{marks}{_text(message.get('content'))}"
        if is_last_answer and leaves_open:
            return prompt.rstrip()
        prompt += "\n"
    return prompt + _ANSWER_STARTS + "<think>" * thinks


def reply(
    prompt: str, length: int, thought_length: int, is_raw: bool, digest: str = ""
) -> Iterator[Token]:
    """The tokens that follow a rendered prompt, which may already hold the first of them.

    A question can set the length, by saying `in 5 words`. Given a digest, each word is signed.
    """
    question, marker, so_far = unsigned(prompt).rpartition(_ANSWER_STARTS)
    if not marker:
        found = _BARE_ANSWER.search(bare := unsigned(prompt))
        question, so_far = (bare[: found.start()], found[0]) if found else (prompt, "")
    length = int([length, *_ASKED_LENGTH.findall(question)][-1])
    signature = digest and f"#{digest[:6]}"
    tools = re.findall(r"<\|tool (.*?)\|>", question)
    seed = (
        crc32(re.sub(r"<\|tool .*?\|>|\[img-\d+\]", "", question).encode(errors="replace")) % 1000
    )
    if so_far.startswith("<think>") and "</think>" not in so_far:
        for index in range(thought_length):  # raw output is not parsed
            yield Token("text" if is_raw else "thought", f"{' ' if index else ''}hmm{index}")
        so_far = ""
    for index in range(len(so_far.rpartition("</think>")[2].split()), length):
        word = f"{_WORDS[index % len(_WORDS)]}{seed + index}{signature}"
        yield Token("text", f"{' ' if index else ''}{word}")
    if tools and CALL_A_TOOL in question:
        yield Token("text", f"<call {tools[0]}>") if is_raw else Token("call", tools[0])


def answer_to(question: str, length: int = 12) -> str:
    tokens = reply(render([{"role": "user", "content": question}]), length, 0, is_raw=False)
    return "".join(token.text for token in tokens)


def unsigned(text: str) -> str:
    return _SIGNATURE.sub("", text)


def signatures(text: str) -> set[str]:
    return set(_SIGNATURE.findall(text))


def tokenize(text: str) -> list[str]:
    text = _IMAGE_MARK.sub(" pixels " * _TOKENS_AN_IMAGE, text)
    return text.replace("|>", "|> ").replace("think>", "think> ").split()


def embed(text: str) -> list[float]:
    return [crc32(f"{axis}{text}".encode(errors="replace")) / 2**32 for axis in range(8)]


def _images(message: dict[str, Any]) -> list[Any]:
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    return message.get("images") or [each for each in parts if "image" in each.get("type", "")]


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return str(content or "")
