"""Cells that hold a whole chat: its `messages`, or the `body` of a line of OpenAI's batch form."""

from typing import Any

from app.features.batch.table import RowError
from app.protocol.bodies import JsonBody
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.errors import ApiError

_HEEDED = {"model", "messages", "stream", "response_format", "reasoning_effort", "user"}


def chat_in(cell: object) -> dict[str, Any] | None:
    """As the fields of an `/api/chat` request. None if it is any other value."""
    if isinstance(cell, dict) and ("messages" in cell or cell.keys() >= {"model", "input"}):
        return _translated(cell)
    if not isinstance(cell, list) or not any(isinstance(e, dict) and "role" in e for e in cell):
        return None
    is_native = all(
        isinstance(each, dict) and isinstance(each.get("content"), str) for each in cell
    )
    return {"messages": cell} if is_native else _translated({"messages": cell})


def _translated(body: dict[str, Any]) -> dict[str, Any]:
    fields = JsonBody.of(body)
    if unheeded := fields.keys() - _HEEDED - OpenAICodec.option_names.keys():
        raise RowError(f"a batch of chats cannot use {', '.join(sorted(unheeded))}")
    try:
        return OpenAICodec.native_request(fields)
    except ApiError as error:
        raise RowError(f"it is not a chat: {error}") from None
