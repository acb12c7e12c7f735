"""An ask as its client sends it, and the answer that it should get."""

from typing import Any

from simulation.scenes import Ask
from simulation.setup import ALIASES, PIPELINE_MODELS
from simulator import language
from simulator.answers import body_for
from simulator.spec import USUAL_BATCH

Message = dict[str, str]

PRIVATE = "confidential"
"""Every prompt has this word, which must be seen nowhere else."""
_SMALL_BATCH = 64
_PIXEL = "iVBORw0KGgo="


def question(ask: Ask) -> str:
    text = f"{PRIVATE} {ask.id}{' and so on' * ask.padding} in {ask.words} words"
    return f"{text}, and {language.CALL_A_TOOL}" if ask.extra == "tools" else text


def texts(ask: Ask) -> list[str]:
    sound = [f"{PRIVATE} {ask.id} text {index}" for index in range(ask.texts)]
    return [*sound[:-1], sound[-1] + " and so on" * (20_000 if ask.extra == "bad" else ask.padding)]


def body(ask: Ask) -> dict[str, Any]:
    if ask.is_lookup:
        return {"model": ask.model}
    if ask.reranks:
        return {"model": ask.model, "query": PRIVATE, "documents": texts(ask)}
    if ask.is_embedding:
        wishes: dict[str, dict[str, Any]] = {
            "bad": {"truncate": False},
            "num_batch": {"options": {"num_batch": _SMALL_BATCH}},
        }
        return {"model": ask.model, "input": texts(ask)} | wishes.get(ask.extra, {})
    extras: dict[str, dict[str, Any]] = {
        "tools": {"tools": [{"type": "function", "name": "f", "function": {"name": "f"}}]},
        "format": {"format": "json"},
        "num_ctx": {"options": {"num_ctx": 2048}},
        "keep_alive": {"keep_alive": 0},
        "effort": {"output_config": {"effort": "high"}},
        "new field": {"new_field": 1},
        "bad": {"truncate": False, "options": {"num_ctx": 2}},
    }
    extra = _with_image(ask) if ask.extra == "image" else extras.get(ask.extra, {})
    return body_for(ask.path, question(ask), ask.model, ask.stream, ask.limit, **extra)


def _with_image(ask: Ask) -> dict[str, Any]:
    """It is a few bytes, and more tokens than the smallest context."""
    text, url = question(ask), f"data:image/png;base64,{_PIXEL}"

    def message(*parts: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"role": "user", "content": parts}]

    words, source = {"type": "text", "text": text}, {"type": "base64", "data": _PIXEL}
    items = {"type": "input_text", "text": text}, {"type": "input_image", "image_url": url}
    by_path: dict[str, dict[str, Any]] = {
        "/api/generate": {"images": [_PIXEL]},
        "/api/chat": {"messages": _messages(ask, [])},
        "/v1/chat/completions": {
            "messages": message({"type": "image_url", "image_url": url}, words)
        },
        "/v1/messages": {"messages": message({"type": "image", "source": source}, words)},
        "/v1/responses": {"input": message(*items)},
    }
    return by_path[ask.path]


def _messages(ask: Ask, earlier: list[Message]) -> list[dict[str, Any]]:
    images = {"images": [_PIXEL]} if ask.extra == "image" else {}
    return [*earlier, {"role": "user", "content": question(ask), **images}]


def models(ask: Ask) -> list[str]:
    """Those that may answer it, the preferred one first."""
    if ask.model == "pipeline":
        return [PIPELINE_MODELS[-1]]
    alias = ALIASES.get(ask.model, {"target": ask.model})
    return [alias["target"], *alias.get("fallback", ())]


def prompt_tokens(ask: Ask, earlier: list[Message]) -> int:
    """Of its longest text, if it has several."""
    if ask.is_embedding:
        return len(texts(ask)[-1].split())
    messages, tools = _messages(ask, earlier), ["f"] * (ask.extra == "tools")
    return len(language.tokenize(language.render(messages, tools, ask.model == "think")))


def num_ctx(ask: Ask) -> int | None:
    own = {"num_ctx": 2048, "bad": 2}.get(ask.extra) if not ask.is_embedding else None
    of_alias: int | None = ALIASES.get(ask.model, {}).get("options", {}).get("num_ctx")
    return own or of_alias


def batch(ask: Ask) -> int:
    return _SMALL_BATCH if ask.extra == "num_batch" else USUAL_BATCH


def right_text(ask: Ask, earlier: list[Message], is_templated: bool = True) -> str:
    """Unsigned. Other servers than Ollama complete a bare prompt without a template."""
    prompt = language.render(_messages(ask, earlier))
    if ask.model == "pipeline":
        prompt = language.render([{"role": "user", "content": f"{_text(prompt)} in 4 words"}])
    words = _text(prompt if is_templated else question(ask)).split(" ")
    return " ".join(words[: ask.limit])


def _text(prompt: str) -> str:
    return "".join(token.text for token in language.reply(prompt, 0, 0, is_raw=False))
