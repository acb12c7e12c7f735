"""Joins stored turns and a client's new one into the request that a backend gets."""

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from app.features.conversations.store import Turn
from app.protocol.chats import Chat, convert
from app.protocol.codecs.base import ChatCodec, Message
from app.protocol.translation.requests import as_ollama_reads


def new_turn(chat: Chat) -> Turn:
    """System messages at its start replace the system prompt, so a client may repeat it."""
    messages = [*map(_readable, chat.messages)]
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    return Turn(chat.codec.dialect, messages[len(system) :], chat.options, system or None)


def _readable(message: Message) -> Message:
    """Ollama takes keys and roles in any case. A message in the usual one is kept as it came."""
    return message if str(message.get("role")).islower() else as_ollama_reads(message)


def messages_of(turns: Sequence[Turn], codec: type[ChatCodec]) -> list[Message]:
    system: list[Message] = []
    messages: list[Message] = []
    for turn in (each for each in turns if each.system):
        system = convert(turn.system or [], turn.dialect, codec)
    # Together, since a tool's result comes a turn after its call.
    for dialect, run in groupby(turns, key=lambda turn: turn.dialect):
        messages += convert([each for turn in run for each in turn.messages], dialect, codec)
    return [each for each in system if each.get("content")] + messages


def options_of(turns: Sequence[Turn]) -> dict[str, Any]:
    return {name: value for turn in turns for name, value in turn.options.items()}


def additions(chat: Chat, model: str, turns: Sequence[Turn]) -> dict[str, object]:
    """The fields to lay over the client's body. A prompt goes to `/api/chat` as a message."""
    fields: dict[str, object] = {"model": model}
    if chat.messages:
        fields["messages"] = messages_of(turns, chat.codec)
    return fields | chat.codec.option_fields(options_of(turns))
