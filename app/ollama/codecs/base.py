"""What every codec does, and the events in which they all describe an answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import msgspec

from app.errors import ApiError
from app.ollama.frames import EVENT_STREAM
from app.ollama.replies import InvalidReply, Usage, read_line
from app.ollama.wire import encode

Fields = Mapping[str, Any]
"""The top level of a request's JSON, with its keys in lower case."""
Message = dict[str, Any]

_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error"}


class Event(msgspec.Struct):
    """What one frame adds to an answer, in no dialect. A frame may add several of these at once."""

    text: str = ""
    thinking: str = ""
    tool_calls: Sequence[Any] = ()
    """As `/api/chat` spells them."""
    is_opaque: bool = False
    """It has content that no field here can hold, such as an image."""
    finish_reason: str = ""
    usage: Usage | None = None
    is_last: bool = False
    native_fields: Mapping[str, Any] | None = None
    """The whole frame, if it was native, so that a native codec can keep its unknown fields."""


class Codec(ABC):
    """Class methods describe a dialect's requests and errors. An instance follows one answer."""

    dialect: ClassVar[str]
    """Its name, which stored conversations record."""
    stream_type: ClassVar[str] = EVENT_STREAM
    streams_by_default: ClassVar[bool] = False
    token_endings: ClassVar[tuple[bytes, ...]] = ()
    """How a frame ends if it is neither an error nor the last, where its ending tells."""

    @classmethod
    def frame(cls, value: object) -> bytes:
        return b"data: " + encode(value) + b"\n\n"

    @classmethod
    def error(cls, error: ApiError, request_id: str) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(error.status, "api_error")
        return {"error": {"message": str(error), "type": kind, "param": None, "code": None}}

    @classmethod
    def error_frame(cls, error: ApiError, request_id: str) -> bytes:
        """The last frame of a broken stream, in the form that makes the dialect's clients raise."""
        return cls.frame(cls.error(error, request_id))

    def decode(self, frame: bytes) -> Event:
        """Raises ReportedError for a frame that is an error, and InvalidReply for nonsense."""
        try:
            return self._decode(frame) if frame.strip() else Event()
        except (AttributeError, LookupError, TypeError):
            raise InvalidReply from None

    @abstractmethod
    def _decode(self, frame: bytes) -> Event:
        """May assume that the frame has its dialect's shape."""


class ChatCodec(Codec):
    """A codec that can also convert messages and write an answer."""

    @classmethod
    def messages(cls, fields: Fields) -> list[Message]:
        messages = fields.get("messages", [])
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            raise ApiError(400, "messages must be a list of objects")
        return messages

    @classmethod
    @abstractmethod
    def to_native(cls, message: Message) -> Message: ...

    @classmethod
    @abstractmethod
    def from_native(cls, message: Message) -> Message: ...

    @classmethod
    @abstractmethod
    def options(cls, fields: Fields) -> dict[str, Any]:
        """The request's options, by Ollama's own names."""

    @classmethod
    @abstractmethod
    def option_fields(cls, options: Fields) -> dict[str, Any]:
        """The fields that set these options, as far as the dialect can."""

    @classmethod
    @abstractmethod
    def format(cls, fields: Fields) -> object:
        """The request's wish for JSON, as the `format` of `/api/chat`."""

    @classmethod
    @abstractmethod
    def native_fields(cls, fields: Fields) -> dict[str, Any]:
        """The fields with which a native request would run the model as this request does."""

    @abstractmethod
    def answering(self, fields: Fields, model: str = "", request_id: str = "") -> Self:
        """Prepares to encode the answer to a request, under the name `model` if one is given."""

    @abstractmethod
    def encode(self, event: Event) -> bytes:
        """The frames that follow those decoded or encoded so far."""

    @abstractmethod
    def encode_reply(self, event: Event) -> bytes:
        """An answer that is not streamed."""

    def decode_reply(self, body: bytes) -> Event:
        try:
            return self._event(read_line(body))
        except (AttributeError, LookupError, TypeError):
            raise InvalidReply from None

    @abstractmethod
    def _event(self, value: dict[str, Any]) -> Event: ...


def event_data(frame: bytes) -> bytes:
    """The data of a server-sent event. Ollama puts it on one line, the last."""
    if frame.startswith(b"data:"):
        return frame[5:].strip()
    return frame.partition(b"\ndata:")[2].strip()


def text_in(value: object) -> str:
    if not isinstance(value, str | None):
        raise InvalidReply
    return value or ""
