"""Putting tokens aside must give the same transcript as reading each frame."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.protocol.codecs.anthropic import AnthropicCodec
from app.protocol.codecs.base import Event
from app.protocol.codecs.native import GenerateCodec, NativeCodec
from app.protocol.codecs.openai import CompletionsCodec, OpenAICodec
from app.protocol.frames import FrameSplitter
from app.protocol.replies import Usage
from app.protocol.transcript import Transcript

CODECS = [NativeCodec, GenerateCodec, OpenAICodec, CompletionsCodec]
TEXTS = st.text(max_size=4) | st.sampled_from(['"done":false}\n', "\ndata:", "long " * 900])
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
EVENTS = st.builds(Event, TEXTS, TEXTS, st.sampled_from([[], [], [], [CALL]]))
LAST = Event("", "", [], False, "stop", Usage(3, 4), True)


def frames_of(codec, events):
    encoder = codec().answering({}, "m")
    return FrameSplitter(codec.stream_type).feed(b"".join(map(encoder.encode, events)))


def summary(transcript):
    transcript.flush()
    public = {name: value for name, value in vars(transcript).items() if name[0] != "_"}
    return public | {"codec": None}


@given(st.sampled_from(CODECS), st.lists(EVENTS), st.booleans(), st.lists(st.integers(0, 20)))
def test_it_does_not_matter_how_frames_are_grouped(codec, events, ends, cuts):
    frames = frames_of(codec, events + [LAST] * ends)
    one_by_one, grouped = Transcript(codec()), Transcript(codec())
    for frame in frames:
        one_by_one.read(frame)
    for start, end in pairwise([0, *sorted(cuts), None]):
        if not grouped.defer(b"".join(frames[start:end])):
            for frame in frames[start:end]:
                grouped.read(frame)
    assert summary(grouped) == summary(one_by_one)


@pytest.mark.parametrize("codec", CODECS)
def test_ordinary_tokens_are_decoded_together(codec):
    chunk = b"".join(frames_of(codec, [Event("a"), Event("b")]))
    assert Transcript(codec()).defer(chunk)
    assert codec().decode_tokens(chunk) == [("a", ""), ("b", "")]


@pytest.mark.parametrize("codec", CODECS)
def test_an_error_or_an_end_among_tokens_is_never_put_aside(codec):
    [token] = frames_of(codec, [Event("a")])
    for other in (codec.frame({"error": "no"}), *frames_of(codec, [LAST]), b"junk\n\n"):
        assert not Transcript(codec()).defer(token + other + token)


@pytest.mark.parametrize("codec", CODECS)
def test_junk_that_ends_as_a_token_does_stops_an_answer_being_continued(codec):
    [token] = frames_of(codec, [Event("a")])
    transcript = Transcript(codec())
    assert transcript.defer(token + token.replace(b"{", b"", 1))
    transcript.flush()
    assert transcript.pieces == ["a"]
    assert transcript.not_resumable_reason == "a frame that cannot be read"


def test_a_dialect_whose_tokens_have_no_telling_end_puts_nothing_aside():
    token = AnthropicCodec.frame({"type": "content_block_delta", "delta": {"text": "a"}})
    assert not Transcript(AnthropicCodec()).defer(token)
