"""Routes whose answers Corral passes on without understanding them."""

from contextlib import suppress
from typing import Any

from app.protocol.codecs.base import Codec, Event, event_data
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import ApiError
from app.protocol.replies import InvalidReply, read_line, usage_of


class OpaqueCodec(Codec):
    """It recognises only errors and counts."""

    dialect = "opaque"
    has_last_frame = False

    def _decode(self, frame: bytes) -> Event:
        data = event_data(frame) or frame
        with suppress(InvalidReply):
            is_last = read_line(data).get("type") == "transcript.text.done"
            usage = usage_of(data)
            has_counts = usage.prompt_tokens or usage.answer_tokens
            return Event(is_opaque=True, usage=usage if has_counts else None, is_last=is_last)
        return Event(is_last=data == b"[DONE]")


class NativeOpaqueCodec(OpaqueCodec):
    """For a route outside /v1, where errors have Ollama's own shape."""

    @classmethod
    def frame(cls, value: object) -> bytes:
        return NativeCodec.frame(value)

    @classmethod
    def error(cls, error: ApiError, request_id: str) -> dict[str, Any]:
        return NativeCodec.error(error, request_id)


class TranscriptionCodec(OpaqueCodec):
    has_last_frame = True


class RerankCodec(OpaqueCodec):
    pass
