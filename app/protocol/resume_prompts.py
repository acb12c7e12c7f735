"""Finds a request that makes a model go on from the text that it had written.

Most templates close a trailing assistant message, and the model then starts a new answer. So the
server renders each candidate first, and one is used only if its prompt is right.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

Body = dict[str, Any]

_MARKER = "CorralMarksTheAnswer"
_ENDS_IN_THOUGHT = re.compile(r"[<\[]\|?(begin_of_)?th(ink|ought)\w*\|?[>\]]\s*\Z", re.IGNORECASE)
_MAKE_THE_PROMPT = ("messages", "system", "template", "context", "suffix", "tools", "images")


class Rendered(msgspec.Struct):
    prompt: str = msgspec.field(name="rendered_template")
    image_count: int = 0


class NotResumable(Exception):
    """Going on could corrupt the answer. Its text says why."""


class Resumption(NamedTuple):
    body: Body
    overlap: str
    """White space that the client has, and that the model is likely to write again."""


async def resume(
    body: Body, thought: str, text: str, render: Callable[[Body], Awaitable[Rendered]]
) -> Resumption:
    """`body` is the request as `/api/chat` or `/api/generate` takes it."""
    is_raw = body.get("raw") and "messages" not in body
    images = images_in(body)
    asked = Rendered(str(body.get("prompt", "")), len(images)) if is_raw else await render(body)
    prompt = asked.prompt
    is_past_thought = not is_raw and bool(thought or _ENDS_IN_THOUGHT.search(prompt[-64:]))

    if is_past_thought or (not is_raw and (images or body.get("tools"))):
        trailing = _with_answer(body, thought, text)
        with_text = (await render(trailing)).prompt
        for kept in (text, text.rstrip()):  # some renderers trim it
            if kept and with_text.startswith(prompt) and with_text[len(prompt) :].endswith(kept):
                return Resumption(trailing, text[len(kept) :] or _last_space(text))
    if body.get("tools"):  # raw output is not parsed, so a tool call would come out as prose
        raise NotResumable("with tools, this model's template cannot take up a partial answer")
    if is_past_thought:
        marked = (await render(_with_answer(body, thought, _MARKER))).prompt
        before, marker, _ = marked.rpartition(_MARKER)
        if not marker or not before.startswith(prompt) or _ENDS_IN_THOUGHT.search(before[-64:]):
            raise NotResumable("this model's template cannot take up an answer after its thought")
        prompt = before
    marks = [prompt.count(f"[img-{index}]") for index in range(len(images))]
    if asked.image_count != len(images) or any(count != 1 for count in marks):
        raise NotResumable("with images, this model's template cannot take up a partial answer")

    raw = {key: value for key, value in body.items() if key not in _MAKE_THE_PROMPT}
    raw |= {"prompt": prompt + text, "raw": True, "think": False}
    return Resumption(raw | ({"images": images} if images else {}), _last_space(text))


def _with_answer(body: Body, thought: str, text: str) -> Body:
    """The request for `/api/chat`, with the answer so far as its last message."""
    if "messages" in body:
        messages = [*body["messages"]]
    else:
        messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        messages.append({"role": "user", "content": body.get("prompt"), "images": images_in(body)})
    begun = messages.pop() if messages and messages[-1].get("role") == "assistant" else {}
    answer = {"role": "assistant", "content": (begun.get("content") or "") + text}
    if thought := (begun.get("thinking") or "") + thought:
        answer["thinking"] = thought
    kept = {key: value for key, value in body.items() if key not in ("prompt", "system", "images")}
    return kept | {"messages": [*messages, answer]}


def images_in(body: Body) -> list[str]:
    return [image for each in body.get("messages", [body]) for image in each.get("images") or ()]


def _last_space(text: str) -> str:
    """A model starts its next word with a space, even if the text already ends in one."""
    return " " if re.search(r"\S \Z", text[-2:]) else ""
