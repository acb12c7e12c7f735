"""A request or an answer means the same after it has been translated."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from app.features.conversations.history import messages_of
from app.features.conversations.store import Turn
from app.protocol.bodies import JsonBody
from app.protocol.codecs.anthropic import AnthropicCodec
from app.protocol.codecs.base import Event
from app.protocol.codecs.native import NativeCodec
from app.protocol.codecs.openai import OpenAICodec
from app.protocol.codecs.responses import ResponsesCodec
from app.protocol.transcript import Transcript
from app.protocol.translation.replies import StreamTranslator
from app.protocol.translation.requests import Abilities, generation

LAST = Event(finish_reason="stop", is_last=True)


def writer():
    return OpenAICodec().answering({}, "m", "1")


def assembled(frames):
    """By OpenAI's own client."""
    state = ChatCompletionStreamState()
    for frame in frames.split(b"\n\n")[:-2]:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(frame.removeprefix(b"data: ")))
    return state.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("how", ["translated", "continued", "continued unread", "run again"])
def test_a_stream_names_its_role_once(how):
    codec, other = writer(), writer()
    frames = (codec if how == "translated" else writer()).encode(Event(thinking="Hmm"))
    transcript, rest = Transcript(codec), [Event("Hel"), Event("lo"), LAST]
    if how == "continued unread":
        assert transcript.defer(frames)
        transcript.flush()
    elif how != "translated":
        transcript.read(frames)
    if how == "run again":
        frames += codec.start_again(True) + codec.splice(other.encode(rest.pop(0)))
    message = assembled(frames + b"".join(map(codec.encode, rest))).message
    assert (message.role, message.content) == ("assistant", "Hello")


def test_logprobs_come_back_from_ollamas_own_route():
    chances = [{"token": "Hi", "logprob": -0.5, "bytes": [72, 105], "top_logprobs": []}]
    line = {"message": {"content": "Hi"}, "logprobs": chances, "done": True}
    event = NativeCodec().decode(json.dumps(line).encode())
    assert assembled(writer().encode(event)).logprobs.content[0].logprob == -0.5
    (choice,) = json.loads(writer().encode_reply(event))["choices"]
    assert choice["logprobs"] == {"content": chances}


def native(codec, **fields):
    return codec.native_request(JsonBody.parse(json.dumps(fields).encode()))


def test_images_stay_beside_their_captions():
    def said(*words):
        parts = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{each}"}}
            if each.isupper()
            else {"type": "text", "text": each}
            for each in words
        ]
        body = native(OpenAICodec, messages=[{"role": "user", "content": parts}])
        return [(each["content"], each.get("images")) for each in body["messages"]]

    assert said("mine:", "AAAA", "yours:", "BBBB") == [
        ("mine:", None),
        ("", ["AAAA"]),
        ("yours:", None),
        ("", ["BBBB"]),
    ]
    assert said("which?", "AAAA", "BBBB") == [("which?", ["AAAA", "BBBB"])]


def test_a_null_in_a_schema_is_kept():
    schema = {"type": "object", "properties": {"none": {"const": None}}}
    wish, unset = {"type": "json_schema", "schema": schema}, {"description": None}
    function = {"name": "f", "parameters": schema} | unset
    bodies = [
        native(
            OpenAICodec,
            response_format={"type": "json_schema", "json_schema": wish},
            tools=[{"type": "function", "function": function}],
        ),
        native(ResponsesCodec, text={"format": wish}, tools=[{"type": "function"} | function]),
        native(
            AnthropicCodec,
            messages=[],
            output_config={"format": wish},
            tools=[{"name": "f", "input_schema": schema} | unset],
        ),
    ]
    for body in bodies:
        assert body["format"] == body["tools"][0]["function"]["parameters"] == schema


def test_a_null_argument_is_kept_and_a_null_field_is_not_set():
    call = {"type": "tool_use", "id": "1", "name": "assign", "input": {"owner": None}}
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": None},
        {"type": "text", "text": None},
    ]
    messages = [{"role": "assistant", "content": [call]}, {"role": "user", "content": results}]
    calling, result = native(AnthropicCodec, messages=messages)["messages"]
    assert calling["tool_calls"][0]["function"]["arguments"] == {"owner": None}
    assert result == {"role": "tool", "tool_call_id": "1", "content": ""}


@pytest.mark.parametrize(
    ("found", "read"),
    [
        ([{"type": "web_search_result", "title": "Oslo", "url": "u"}], "- Oslo: u\n"),
        (
            {"type": "web_search_tool_result_error", "error_code": "unavailable"},
            "web_search_tool_result_error: unavailable",
        ),
    ],
)
def test_an_earlier_web_search_stays_in_the_history(found, read):
    blocks = [
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": found},
        {"type": "text", "text": "It rains."},
    ]
    body = native(AnthropicCodec, messages=[{"role": "assistant", "content": blocks}])
    assert body["messages"][1:] == [{"role": "tool", "tool_call_id": "1", "content": read}]
    assert body["messages"][0]["tool_calls"][0]["function"]["arguments"] == {"query": "Oslo"}


def test_a_result_follows_its_call_although_a_text_was_replayed_between():
    items = [
        {"role": "assistant", "content": "First."},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "reasoning", "encrypted_content": "Hmm"},
        {"role": "assistant", "content": "Looking."},
        {"type": "function_call_output", "call_id": "1", "output": "rain"},
    ]
    messages = native(ResponsesCodec, input=items)["messages"]
    assert [each["content"] for each in messages] == ["First.\nLooking.", "rain"]
    assert (messages[0]["thinking"], messages[0]["tool_calls"][0]["id"]) == ("Hmm", "1")


def test_a_thought_that_ends_the_input_is_kept():
    items = [{"role": "user", "content": "Hi"}, {"type": "reasoning", "encrypted_content": "Hmm"}]
    assert native(ResponsesCodec, input=items)["messages"][-1].get("thinking") == "Hmm"


def for_openai(*messages, server=""):
    return generation({"messages": [*messages]}, True, Abilities(server))[1]


def calling(name, **id_):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name}} | id_]}


def test_results_find_calls_that_came_in_messages_of_their_own():
    results = [{"role": "tool", "tool_call_id": each} for each in "ab"]
    sent = for_openai(calling("f", id="a"), calling("g", id="b"), *results)["messages"]
    assert [each["tool_call_id"] for each in sent[2:]] == ["a", "b"]

    results = [{"role": "tool", "tool_name": each} for each in "gf"]
    sent = for_openai(calling("f"), calling("g"), *results)["messages"]
    ids = [each["tool_calls"][0]["id"] for each in sent[:2]]
    assert [each.get("tool_call_id") for each in sent[2:]] == ids[::-1]


@pytest.mark.parametrize(("said", "answered"), [({}, "b"), ({"tool_call_id": "a"}, "a")])
def test_a_call_of_an_earlier_turn_is_answered_only_by_its_id(said, answered):
    history = [calling("f", id="a"), {"role": "user", "content": "No"}, calling("f", id="b")]
    sent = for_openai(*history, {"role": "tool"} | said)["messages"]
    assert sent[-1]["tool_call_id"] == answered


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_an_answer_that_the_client_began_is_taken_up(server):
    asked, begun = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    assert for_openai(asked, begun, server=server).items() >= going_on.items()
    for last in (asked, calling("f") | begun):
        assert going_on.keys().isdisjoint(for_openai(asked, last, server=server))


def test_an_empty_last_answer_is_left_out():
    asked = {"role": "user", "content": "Hi"}
    sent = for_openai(asked, {"role": "assistant", "content": ""}, server="llamacpp")
    assert sent["messages"] == [asked]


def test_a_result_that_was_stored_from_v1_has_its_tools_name_on_ollamas_own_route():
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    said = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c"}]
    turns = [Turn(OpenAICodec.dialect, [each], {}, None) for each in said]
    assert messages_of(turns, NativeCodec)[-1]["tool_name"] == "clock"


@pytest.mark.parametrize(
    ("codec", "name"), [(OpenAICodec, "stop"), (AnthropicCodec, "stop_sequences")]
)
def test_an_empty_list_of_stops_leaves_the_models_own(codec, name):
    assert native(codec, messages=[], **{name: []})["options"] == {}
    assert native(codec, messages=[], **{name: ["."]})["options"] == {"stop": ["."]}
    assert native(NativeCodec, options={"stop": []})["options"] == {"stop": []}


def test_another_servers_tool_calls_are_numbered_as_ollamas_are():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fg"]
    frames = writer().encode(Event(tool_calls=calls, finish_reason="stop", is_last=True))
    said, _ = StreamTranslator("m", 0).events(frames, 1)
    assert [each["function"].get("index") for each in said.tool_calls] == [0, 1]


@pytest.mark.parametrize("kind", [{}, {"type": ""}, {"type": None}])
def test_a_tool_with_no_type_is_a_function(kind):
    tool = {"function": {"name": "f"}}
    _, sent = generation({"messages": [], "tools": [kind | tool]}, True, Abilities())
    assert sent["tools"] == [{"type": "function"} | tool]


def test_an_older_ollamas_tool_calls_get_ids():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fg"]
    event = Event(tool_calls=calls, finish_reason="stop", is_last=True)
    first, second = assembled(writer().encode(event)).message.tool_calls
    assert None is not first.id != second.id
