"""What every codec does, and the events in which they all describe an answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from secrets import token_hex
from typing import Any, ClassVar, Self

import msgspec

from app.protocol.bodies import JsonBody
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.frames import EVENT_STREAM
from app.protocol.replies import InvalidReply, Usage, read_line
from app.protocol.wire import encode

Fields = Mapping[str, Any]
"""The top level of a request's JSON, with its keys in lower case."""
Message = dict[str, Any]

_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error"}
_BY_CODE: dict[str, dict[str, str]] = {
    ErrorCode.CONTEXT_EXCEEDED: {"code": "context_length_exceeded"},
    ErrorCode.QUOTA_SPENT: {"type": "insufficient_quota", "code": "insufficient_quota"},
}
"""OpenAI's names. Without the second, Codex retries for ever."""


class Event(msgspec.Struct):
    """What one frame adds to an answer, in no dialect. A frame may add several of these at once."""

    text: str = ""
    thinking: str = ""
    tool_calls: Sequence[Any] = ()
    """As `/api/chat` spells them."""
    is_opaque: bool = False
    """It has content that no field here can hold, such as an image or part of a tool call."""
    finish_reason: str = ""
    usage: Usage | None = None
    is_last: bool = False
    native_fields: Mapping[str, Any] | None = None
    """The whole frame, if it was native, so that a native codec can keep its unknown fields."""


class Plain(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A part of a frame that holds an ordinary token. Any other field makes it fail to decode."""


class Codec(ABC):
    """Class methods describe a dialect's requests and errors. An instance follows one answer."""

    dialect: ClassVar[str]
    """Its name, which stored conversations record."""
    stream_type: ClassVar[str] = EVENT_STREAM
    streams_by_default: ClassVar[bool] = False
    token_ending: ClassVar[bytes] = b""
    """How a frame ends if it is neither an error nor the last, where its ending tells."""
    has_last_frame: ClassVar[bool] = True
    """If not, a stream is complete when its body ends."""

    @classmethod
    def frame(cls, value: object) -> bytes:
        return b"data: " + encode(value) + b"\n\n"

    @classmethod
    def error(cls, error: ApiError, request_id: str) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(error.status, "api_error")
        named = {"type": kind, "param": None, "code": None} | _BY_CODE.get(error.code, {})
        return {"error": {"message": str(error)} | named}

    @classmethod
    def error_frame(cls, error: ApiError, request_id: str) -> bytes:
        """The last frame of a broken stream, in the form that makes the dialect's clients raise."""
        return cls.frame(error.backend_error or cls.error(error, request_id))

    @classmethod
    def heartbeat(cls, model: str, degraded: str = "") -> bytes:
        """A frame that adds nothing to an answer. It can say what came too late for a header."""
        return f": x-corral-degraded: {degraded}\n\n".encode() if degraded else b": keep-alive\n\n"

    def decode(self, frame: bytes) -> Event:
        """Raises ReportedError for a frame that is an error, and InvalidReply for nonsense."""
        try:
            return self._decode(frame) if frame.strip() else Event()
        except (AttributeError, LookupError, TypeError):
            raise InvalidReply from None

    def missing_end(self) -> bytes:
        """The last frame, if the answer is complete without it and the server sent none."""
        return b""

    def decode_tokens(self, frames: bytes) -> list[tuple[str, str]]:
        """The text and the thought of each frame, at a tenth of the cost of `decode`.

        Raises ValueError unless they are all ordinary tokens. Needed only with a `token_ending`.
        """
        raise NotImplementedError

    @abstractmethod
    def _decode(self, frame: bytes) -> Event:
        """May assume that the frame has its dialect's shape."""


class TextCodec(Codec):
    """A codec that can also translate a request to Ollama's own API, and write an answer."""

    option_names: ClassVar[Mapping[str, str]] = {}
    """The fields of a request that are options to Ollama, and their names there."""
    sampling_defaults: ClassVar[Mapping[str, float]] = {}
    """What Ollama before 0.40.15 uses in this dialect, in place of the model's own defaults."""

    @classmethod
    def options(cls, fields: Fields) -> dict[str, Any]:
        """The request's options, by Ollama's own names."""
        names = cls.option_names.items()
        options = {native: fields[name] for name, native in names if fields.get(name) is not None}
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        elif options.get("stop") == []:  # on Ollama's own routes, it would clear the model's stops
            del options["stop"]
        return options

    @classmethod
    def option_fields(cls, options: Fields) -> dict[str, Any]:
        """The fields that set these options, as far as the dialect can."""
        names = {native: name for name, native in reversed([*cls.option_names.items()])}
        return {names[native]: value for native, value in options.items() if native in names}

    @classmethod
    def native_request(cls, fields: Fields) -> dict[str, Any]:
        """The same request for `/api/chat` or, if it has no `messages`, for `/api/generate`."""
        try:
            native = cls._native_request(fields)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ApiError(400, "a message or a tool has an unknown shape") from None
        stream = bool(fields.get("stream", cls.streams_by_default))
        native |= {"model": fields.get("model"), "options": cls.options(fields), "stream": stream}
        return {key: value for key, value in native.items() if value is not None}

    @classmethod
    @abstractmethod
    def _native_request(cls, fields: Fields) -> dict[str, Any]:
        """May assume that the request has its dialect's shape."""

    @abstractmethod
    def answering(self, fields: Fields, model: str = "", request_id: str = "") -> Self:
        """Prepares to encode the answer to a request, under the name `model` if one is given."""

    @abstractmethod
    def encode(self, event: Event) -> bytes:
        """The frames that follow those decoded or encoded so far."""

    @abstractmethod
    def encode_reply(self, event: Event) -> bytes:
        """An answer that is not streamed."""

    @abstractmethod
    def start_again(self, has_thought: bool) -> bytes:
        """The frames that set what has been sent apart from a second run of the request."""

    @abstractmethod
    def splice(self, frame: bytes) -> bytes:
        """Rewrites a frame of that second run to follow on. The result must then be decoded."""


class ChatCodec(TextCodec):
    """A codec whose messages can be stored, and converted to another's."""

    @classmethod
    def messages(cls, fields: Fields) -> list[Message]:
        messages = fields.get("messages", [])
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            raise ApiError(400, "messages must be a list of objects")
        return messages

    @classmethod
    @abstractmethod
    def from_native(cls, message: Message) -> Message: ...

    @classmethod
    @abstractmethod
    def format(cls, fields: Fields) -> object:
        """The request's wish for JSON, as the `format` of `/api/chat`."""

    def decode_reply(self, body: bytes) -> Event:
        try:
            return self._event(read_line(body))
        except (AttributeError, LookupError, TypeError):
            raise InvalidReply from None

    @abstractmethod
    def _event(self, value: dict[str, Any]) -> Event: ...


def as_sent(fields: Fields) -> Fields:
    """With the nested nulls, which in a schema or a tool's arguments are values."""
    return fields.as_sent if isinstance(fields, JsonBody) else fields


def event_data(frame: bytes) -> bytes:
    """The data of a server-sent event, whose other lines may come before it or after."""
    if frame.startswith(b"data:") and b"\n" not in (data := frame[5:].strip()):
        return data
    lines = (line[5:].strip() for line in frame.split(b"\n") if line.startswith(b"data:"))
    return b"\n".join(lines)


def named_event(value: Mapping[str, Any]) -> bytes:
    return b"event: %s\n" % str(value["type"]).encode() + Codec.frame(value)


def call_id(call: Mapping[str, Any]) -> str:
    """Older servers give a tool call no ID, and these dialects need one."""
    return str(call.get("id") or f"call_{token_hex(4)}")


def think_for(effort: object) -> object:
    """OpenAI's reasoning effort as Ollama's `think`."""
    levels = {"none": False, "minimal": "low", "xhigh": "max", "ultra": "max", "": None}
    return levels.get(str(effort or ""), effort)


def text_in(value: object) -> str:
    if not isinstance(value, str | None):
        raise InvalidReply
    return value or ""
