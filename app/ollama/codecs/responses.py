"""OpenAI's responses: named and numbered events, about a list of output items."""

from app.errors import ApiError
from app.ollama.codecs.base import Codec, Event, event_data, text_in
from app.ollama.replies import ReportedError, message_of, read_line, v1_usage


class ResponsesCodec(Codec):
    dialect = "responses"

    @classmethod
    def error_frame(cls, error: ApiError, request_id: str) -> bytes:
        # The API defines a flat event, but its Python client raises only on a nested error.
        flat = {"type": "error", "code": "server_error", "message": str(error)}
        return b"event: error\n" + cls.frame(cls.error(error, request_id) | flat)

    def _decode(self, frame: bytes) -> Event:
        if not (data := event_data(frame)):
            return Event()
        value = read_line(data)
        match value.get("type"):
            case "error":
                raise ReportedError(message_of(value))
            case "response.output_text.delta":
                return Event(text=text_in(value["delta"]))
            case "response.reasoning_summary_text.delta":
                return Event(thinking=text_in(value["delta"]))
            case "response.completed" | "response.incomplete" | "response.failed":
                usage = (value.get("response") or {}).get("usage")
                return Event(usage=v1_usage(usage) if usage else None, is_last=True)
        return Event(is_opaque="delta" in value)
