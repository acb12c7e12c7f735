"""Joins stored turns and a client's new one into the request that a backend gets."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from app.conversations.store import Turn
from app.ollama import routes
from app.ollama.chats import OPENAI_OPTIONS, Chat, Message, convert
from app.ollama.dialects import Dialect


def new_turn(chat: Chat) -> Turn:
    """System messages at its start replace the system prompt, so a client may repeat it."""
    system = list(takewhile(lambda message: message.get("role") == "system", chat.messages))
    return Turn(
        chat.route.dialect.value, chat.messages[len(system) :], chat.options, system or None
    )


def messages_of(turns: Sequence[Turn], dialect: Dialect) -> list[Message]:
    system: list[Message] = []
    messages: list[Message] = []
    for turn in turns:
        if turn.system:
            system = convert(turn.system, Dialect(turn.dialect), dialect)
        messages += convert(turn.messages, Dialect(turn.dialect), dialect)
    return [each for each in system if each.get("content")] + messages


def options_of(turns: Sequence[Turn]) -> dict[str, Any]:
    return {name: value for turn in turns for name, value in turn.options.items()}


def additions(chat: Chat, model: str, turns: Sequence[Turn]) -> dict[str, object]:
    """The fields to lay over the client's body. A prompt goes to `/api/chat` as a message."""
    fields: dict[str, object] = {"model": model}
    if chat.messages:
        fields["messages"] = messages_of(turns, chat.route.dialect)
    options = options_of(turns)
    if chat.route is not routes.OPENAI_CHAT:
        return fields | ({"options": options} if options else {})
    return fields | {
        name: options[ours] for name, ours in OPENAI_OPTIONS.items() if ours in options
    }
