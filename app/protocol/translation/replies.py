"""Answers in OpenAI's dialect, as Ollama's own routes would give them."""

from math import hypot
from typing import Any

import msgspec

from app.protocol.codecs.base import Event, Fields
from app.protocol.codecs.native import NativeCodec, envelope
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.frames import EVENT_STREAM, MAX_FRAME, FrameSplitter
from app.protocol.replies import InvalidReply, ReportedError, Usage, native_counts, v1_usage
from app.protocol.wire import encode


class StreamTranslator:
    """It is told the time, for a server that reports no timings."""

    def __init__(self, model: str, sent_at: float):
        self._model = model
        self._sent_at = sent_at
        self._splitter = FrameSplitter(EVENT_STREAM)
        self._decoder = OpenAICodec()
        self._first_token_at = 0.0
        self._tokens = self._calls = 0
        self._finish_reason = ""
        self._usage: Usage | None = None

    def events(self, chunk: bytes, now: float) -> list[Event]:
        """An empty chunk is the end of the body."""
        events = []
        for frame in self._splitter.feed(chunk) if chunk else self._splitter.finish():
            event = self._decoder.decode(frame)
            if event.finish_reason not in ("", "length") and event.is_opaque:
                raise ReportedError("error parsing tool call: its arguments are not valid JSON")
            if event.text or event.thinking or event.tool_calls or event.is_opaque:
                self._first_token_at, self._tokens = self._first_token_at or now, self._tokens + 1
            if event.text or event.thinking or event.tool_calls:
                for call in event.tool_calls:  # Open WebUI joins calls that have the same index
                    call["function"]["index"], self._calls = self._calls, self._calls + 1
                said = Event(event.text, event.thinking, event.tool_calls)
                said.native_fields = envelope(self._model)
                events.append(said)
            self._finish_reason = event.finish_reason or self._finish_reason
            self._usage = event.usage or self._usage
            if event.is_last and self._finish_reason:  # with no reason, it was cut
                events.append(self._last_event(now))
        if self._finish_reason and not chunk:  # not every server sends [DONE]
            events.append(self._last_event(now))
        if len(self._splitter.unfinished) > MAX_FRAME:
            raise InvalidReply
        return events

    def _last_event(self, now: float) -> Event:
        reason, self._finish_reason = self._finish_reason, ""
        usage = self._usage or Usage(answer_tokens=self._tokens)
        usage.total_seconds = now - self._sent_at
        # The time before the first token may have been a wait, so it is not called reading.
        usage.answer_seconds = usage.answer_seconds or now - (self._first_token_at or now)
        return Event(
            finish_reason=reason if reason in ("length", "content_filter") else "stop",
            usage=usage,
            is_last=True,
            native_fields=envelope(self._model),
        )


def joined(events: list[Event]) -> Event:
    """A stream's events as one, for a client that did not ask for a stream."""
    return msgspec.structs.replace(
        events[-1],
        text="".join(each.text for each in events),
        thinking="".join(each.thinking for each in events),
        tool_calls=[call for each in events for call in each.tool_calls],
    )


def loaded(codec: NativeCodec, model: str) -> bytes:
    """The answer to a request with no prompt. These servers keep their models loaded."""
    return codec.encode_reply(
        Event(finish_reason="load", is_last=True, native_fields=envelope(model))
    )


class _Vector(msgspec.Struct):
    embedding: msgspec.Raw
    index: int = 0


class _Vectors(msgspec.Struct):
    data: list[_Vector]
    usage: dict[str, Any] | None = None


def embedded(body: bytes, fields: Fields, is_legacy: bool, seconds: float) -> bytes:
    """The numbers are passed on undecoded, unless the vectors must be shortened."""
    try:
        reply = msgspec.json.decode(body, type=_Vectors)
        vectors = _in_order(reply.data, 1 if is_legacy else _count(fields["input"]))
        if is_legacy:
            return msgspec.json.encode({"embedding": vectors[0]})
        if isinstance(size := fields.get("dimensions"), int) and size > 0:
            vectors = [_scaled(msgspec.json.decode(v, type=list[float])[:size]) for v in vectors]
    except (ValueError, RecursionError):
        raise InvalidReply from None
    counts = native_counts(Usage(v1_usage(reply.usage or {}).prompt_tokens, total_seconds=seconds))
    model = msgspec.Raw(encode(fields.get("model")))
    return msgspec.json.encode({"model": model, "embeddings": vectors} | counts)


def _count(given: object) -> int:
    """A list of tokens is one input."""
    if isinstance(given, list) and not any(isinstance(each, int) for each in given):
        return len(given)
    return 1


def _in_order(vectors: list[_Vector], inputs: int) -> list[Any]:
    """One for each input. Some servers do not number them."""
    ordered = sorted(vectors, key=lambda each: each.index)
    if [each.index for each in ordered] not in ([*range(inputs)], [0] * inputs):
        raise InvalidReply
    return [each.embedding for each in ordered]


def _scaled(vector: list[float]) -> list[float]:
    length = hypot(*vector) or 1
    return [each / length for each in vector]
