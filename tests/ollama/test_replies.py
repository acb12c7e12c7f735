from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.ollama.dialects import Dialect
from app.ollama.faults import Fault, classify
from app.ollama.frames import EVENT_STREAM, NDJSON, FrameSplitter
from app.ollama.inventory import read_listing
from app.ollama.replies import InvalidReply, ReportedError
from app.ollama.transcript import Transcript

PIECES = st.lists(st.sampled_from([b"\n", b"\r", b"\n\n"]) | st.binary(max_size=6)).map(b"".join)
KEYS = ["done", "message", "content", "choices", "delta", "usage", "type", "response", "eval_count"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=10,
)


@given(st.sampled_from([NDJSON, EVENT_STREAM]), PIECES, st.lists(st.integers(0, 80)))
def test_frames_do_not_depend_on_how_bytes_are_split(content_type, data, cuts):
    whole, piecewise = FrameSplitter(content_type), FrameSplitter(content_type)
    chunks = [data[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    frames = [frame for chunk in chunks if chunk for frame in piecewise.feed(chunk)]
    assert frames == whole.feed(data)
    assert b"".join(frames) + piecewise.unfinished == data
    assert all(frame.endswith(b"\n") for frame in frames)


@given(st.sampled_from(Dialect), st.binary(max_size=30), VALUES)
def test_arbitrary_frames_are_read_or_called_garbled(dialect, junk, value):
    transcript = Transcript(dialect)
    for frame in (junk, b"data: " + junk, dialect.frame(value)):
        try:
            transcript.read(frame)
        except (InvalidReply, ReportedError):
            continue
        assert transcript.usage.answer_tokens >= 0
        assert all(isinstance(piece, str) for piece in transcript.pieces)


@pytest.mark.parametrize(
    ("dialect", "frame"),
    [
        (Dialect.NATIVE, {"response": '{"error": "x", "done":true}', "done": False}),
        (Dialect.OPENAI, {"choices": [{"delta": {"content": "data: [DONE]"}}]}),
        (Dialect.ANTHROPIC, {"delta": {"text": "\nevent: message_stop\n"}}),
    ],
)
def test_an_answer_may_talk_about_markers(dialect, frame):
    (transcript := Transcript(dialect)).read(dialect.frame(frame))
    assert (transcript.finished, transcript.tokens) == (False, 1)


@pytest.mark.parametrize(
    ("status", "message", "fault"),
    [
        (404, "model 'x' not found", Fault.MISSING),
        (400, "the input length exceeds the context length", Fault.CLIENT),
        (500, 'option "num_ctx" must be of type integer', Fault.CLIENT),
        (500, 'invalid format: "model requires more system memory"', Fault.CLIENT),
        (500, "template: :1: unclosed action", Fault.CLIENT),
        (503, "server busy, please try again.  maximum pending requests exceeded", Fault.BUSY),
        (500, "model requires more system memory (45.1 GiB) than is available", Fault.LOAD),
        (500, "llama runner process has terminated: exit status 2", Fault.LOAD),
        (500, "model runner has unexpectedly stopped, this may be due to", Fault.CRASH),
        (400, 'do embedding request: Post "http://127.0.0.1:1/embedding": EOF', Fault.CRASH),
        (502, "<html>Bad Gateway</html>", Fault.UNEXPLAINED),
    ],
)
def test_whose_fault(status, message, fault):
    assert classify(status, message) is fault


def test_a_listing_keeps_its_sound_entries():
    body = b'{"models": [5, {}, {"name": 7}, {"name": "no good"}, {"name": "M", "size": "big"}]}'
    assert list(read_listing(body)) == ["m:latest"]
