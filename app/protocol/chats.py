"""A request on one of the routes whose messages Corral can read and convert."""

from dataclasses import dataclass
from typing import Any, Self

from app.protocol import routes
from app.protocol.codecs.base import ChatCodec, Fields, Message
from app.protocol.codecs.native import GenerateCodec, NativeCodec
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.errors import ApiError
from app.protocol.routes import Route

CHAT_ROUTES: dict[Route, type[ChatCodec]] = {
    routes.CHAT: NativeCodec,
    routes.GENERATE: GenerateCodec,
    routes.OPENAI_CHAT: OpenAICodec,
}
CHAT_PATHS = ", ".join(route.path for route in CHAT_ROUTES)


@dataclass(slots=True)
class Chat:
    codec: type[ChatCodec]
    fields: Fields
    messages: list[Message]
    """In the codec's dialect. A prompt is one user message, after any system prompt."""

    @classmethod
    def read(cls, route: Route, fields: Fields) -> Self:
        codec = CHAT_ROUTES[route]
        return cls(codec, fields, codec.messages(fields))

    @property
    def streams(self) -> bool:
        return bool(self.fields.get("stream", self.codec.streams_by_default))

    @property
    def options(self) -> dict[str, Any]:
        return self.codec.options(self.fields)

    @property
    def format(self) -> object:
        return self.codec.format(self.fields)


def convert(messages: list[Message], dialect: str, target: type[ChatCodec]) -> list[Message]:
    if dialect == target.dialect:
        return messages
    try:
        if dialect == OpenAICodec.dialect:
            return OpenAICodec.native_messages(messages)
        return [*map(target.from_native, messages)]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ApiError(400, "a message has content or a tool call of an unknown shape") from None
