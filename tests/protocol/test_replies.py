import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.protocol.codecs.anthropic import AnthropicCodec
from app.protocol.codecs.base import Event
from app.protocol.codecs.native import GenerateCodec, NativeCodec
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.codecs.responses import ResponsesCodec
from app.protocol.faults import Fault, classify
from app.protocol.frames import EVENT_STREAM, NDJSON, FrameSplitter
from app.protocol.inventory import read_listing
from app.protocol.replies import InvalidReply, ReportedError, Usage
from app.protocol.transcript import Transcript

PIECES = st.lists(st.sampled_from([b"\n", b"\r", b"\n\n"]) | st.binary(max_size=6)).map(b"".join)
KEYS = ["done", "message", "content", "choices", "delta", "usage", "type", "response", "eval_count"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=10,
)
TOKEN_FRAMES = [
    (NativeCodec, lambda text: {"message": {"content": text}, "done": False}),
    (OpenAICodec, lambda text: {"choices": [{"delta": {"content": text}}]}),
    (AnthropicCodec, lambda text: {"type": "content_block_delta", "delta": {"text": text}}),
    (ResponsesCodec, lambda text: {"type": "response.output_text.delta", "delta": text}),
]


@given(st.sampled_from([NDJSON, EVENT_STREAM]), PIECES, st.lists(st.integers(0, 80)))
def test_frames_do_not_depend_on_how_bytes_are_split(content_type, data, cuts):
    whole, piecewise = FrameSplitter(content_type), FrameSplitter(content_type)
    chunks = [data[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    frames = [frame for chunk in chunks if chunk for frame in piecewise.feed(chunk)]
    assert frames == whole.feed(data)
    assert b"".join(frames) + piecewise.unfinished == data
    assert all(frame.endswith(b"\n") for frame in frames)


@given(st.sampled_from(TOKEN_FRAMES), st.binary(max_size=30), VALUES, st.text(min_size=1))
def test_a_bad_frame_changes_nothing_and_the_tokens_around_it_are_kept(spelling, junk, value, text):
    codec, token = spelling
    for frame in (junk, b"data: " + junk, codec.frame(value)):
        (transcript := Transcript(codec())).read(codec.frame(token(text)))
        try:
            transcript.read(frame)
        except (InvalidReply, ReportedError):
            transcript.read(codec.frame(token(text)))
            assert (transcript.pieces, transcript.tokens) == ([text, text], 2)
            assert not transcript.finished
        else:
            assert transcript.pieces[0] == text
            assert all(json.dumps(piece).encode() in frame for piece in transcript.pieces[1:])


@pytest.mark.parametrize("codec", dict(TOKEN_FRAMES))
@pytest.mark.parametrize("value", [[], "text", {"error": "no"}])
def test_a_frame_that_is_no_object_or_is_an_error_is_not_taken(codec, value):
    with pytest.raises(ReportedError if "error" in value else InvalidReply):
        codec().decode(codec.frame(value))


@given(st.sampled_from([NativeCodec, GenerateCodec, OpenAICodec]), st.text(), st.text(), st.text())
def test_what_a_codec_encodes_it_decodes(codec, text, thinking, argument):
    function = {"name": "f", "arguments": {"x": argument}}
    calls = [{"id": "1", "type": "function", "function": function}]
    events = [Event(text, thinking, calls), Event("", "", [], False, "length", Usage(3, 4), True)]
    encoder = codec().answering({"stream_options": {"include_usage": True}}, "m")
    frames = FrameSplitter(codec.stream_type).feed(b"".join(map(encoder.encode, events)))
    first, *rest = map(codec().decode, frames)
    assert (first.text, first.thinking) == (text, thinking)
    assert [call for event in (first, *rest) for call in event.tool_calls] == calls
    assert rest[0].finish_reason == "length"
    assert [event.usage for event in rest if event.usage] == [Usage(3, 4)]
    assert [event.is_last for event in (first, *rest)] == [False] * len(rest) + [True]


@pytest.mark.parametrize(
    ("codec", "frame"),
    [
        (NativeCodec, {"response": '{"error": "x", "done":true}', "done": False}),
        (OpenAICodec, {"choices": [{"delta": {"content": "data: [DONE]"}}]}),
        (AnthropicCodec, {"delta": {"text": "\nevent: message_stop\n"}}),
    ],
)
def test_an_answer_may_talk_about_markers(codec, frame):
    (transcript := Transcript(codec())).read(codec.frame(frame))
    assert (transcript.finished, transcript.tokens) == (False, 1)


@pytest.mark.parametrize(
    ("status", "message", "fault"),
    [
        (404, "model 'x' not found", Fault.MISSING),
        (400, "the input length exceeds the context length", Fault.TOO_LONG),
        (500, 'option "num_ctx" must be of type integer', Fault.CLIENT),
        (500, 'invalid format: "model requires more system memory"', Fault.CLIENT),
        (500, "template: :1: unclosed action", Fault.CLIENT),
        (503, "server busy, please try again.  maximum pending requests exceeded", Fault.BUSY),
        (500, "model requires more system memory (45.1 GiB) than is available", Fault.LOAD),
        (500, "llama runner process has terminated: exit status 2", Fault.LOAD),
        (500, "model runner has unexpectedly stopped, this may be due to", Fault.CRASH),
        (400, 'do embedding request: Post "http://127.0.0.1:1/embedding": EOF', Fault.CRASH),
        (500, "llama-server process has terminated: exit status 1", Fault.LOAD),
        (500, "llama-server reported out-of-memory during startup: x", Fault.LOAD),
        (500, "llama-server startup failed after projector CPU offload retry", Fault.LOAD),
        (500, "timed out waiting for llama-server to start", Fault.LOAD),
        (500, "mlx runner failed: x", Fault.LOAD),
        (500, "model requires 40 GiB but only 8 GiB are available", Fault.LOAD),
        (500, "llama-server process no longer running: 9", Fault.CRASH),
        (500, "mlx runner exited unexpectedly: signal: killed", Fault.CRASH),
        (500, "llama-server chat error: x", Fault.CLIENT),
        (500, "llama-server chat error: map[code:500 message:Compute error.]", Fault.UNEXPLAINED),
        (400, "embedding contains NaN or Inf values", Fault.UNEXPLAINED),
        (500, '{"error":{"code":400,"message":"Unable to generate parser"}}', Fault.CLIENT),
        (500, '{"error":{"code":500,"message":"\\nError: Jinja Exception: No"}}', Fault.CLIENT),
        (400, '{"error":{"code":500,"message":"Compute error."}}', Fault.UNEXPLAINED),
        (500, "llama-server template error: x", Fault.CLIENT),
        (500, 'llama-server returned invalid tool call arguments for "f"', Fault.CLIENT),
        (500, "no user query found in messages", Fault.CLIENT),
        (500, "XML syntax error on line 3: unexpected EOF", Fault.CLIENT),
        (500, "failed to parse JSON: invalid character '}'", Fault.CLIENT),
        (500, "empty function name", Fault.CLIENT),
        (500, "prediction aborted, token repeat limit reached", Fault.GARBAGE),
        (502, "<html>Bad Gateway</html>", Fault.UNEXPLAINED),
    ],
)
def test_whose_fault(status, message, fault):
    assert classify(status, message) is fault


def test_a_listing_keeps_its_sound_entries():
    body = b'{"models": [5, {}, {"name": 7}, {"name": "no good"}, {"name": "M", "size": "big"}]}'
    assert list(read_listing(body)) == ["m:latest"]
