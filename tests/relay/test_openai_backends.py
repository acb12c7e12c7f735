"""Ollama's own routes on a server that speaks only OpenAI's API, as vLLM does."""

import json
from random import Random

import pytest
from aiohttp import web
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from app.protocol.translation.replies import StreamTranslator, joined
from simulator.other_servers import SimulatedOpenAI
from tests.support.fleet import open_stream
from tests.support.processes import run_corral

PIXEL = "iVBORw0KGgoAAAANSUhEUg=="
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
COUNTS = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def call_piece(**function):
    return chunk(tool_calls=[{"index": 0, "id": "call_1", "function": function}])


class OpenAIServer:
    def __init__(self, backend):
        self.entry, self.asked, self.error = backend.entry, [], None
        self.listed = {"id": "Org/Big-7B", "max_model_len": 8192}
        self.chunks = [chunk(content="Hel"), chunk(content="lo"), chunk("stop"), COUNTS, "[DONE]"]
        backend.intercept = self._answer

    async def _answer(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": [self.listed]})
        if request.path not in ("/v1/chat/completions", "/v1/completions", "/v1/embeddings"):
            return web.json_response({"detail": "Not Found"}, status=404)
        self.asked.append(body := await request.json())
        if self.error:
            said = {"message": self.error[1]}
            is_flat = self.listed.get("owned_by") == "sglang"
            error = said | {"object": "error"} if is_flat else {"error": said}
            return web.json_response(error, status=self.error[0])
        if "input" in body:
            data = [
                {"index": 1, "embedding": [0, 1, 0]},
                {"index": 0, "embedding": [0.3, 0.4, 0.8]},
            ]
            return web.json_response({"data": data, "usage": {"prompt_tokens": 4}})
        response = await open_stream(request, "text/event-stream")
        for each in self.chunks:
            text = each if isinstance(each, str) else json.dumps(each)
            await response.write(f"data: {text}\n\n".encode())
        return response


@pytest.fixture
async def server(fleet):
    return OpenAIServer(await fleet.backend())


@pytest.fixture
async def alone(fleet, server):
    return await fleet.corral(server.entry(rename={"Org/Big-7B": "m"}))


@pytest.fixture
async def mixed(fleet, server):
    """The Ollama, b, is used only when a is of no use."""
    ollama = await fleet.backend()
    return await fleet.corral(server.entry(rename={"Org/Big-7B": "m"}), ollama.entry(tier=2))


@pytest.mark.parametrize("suffix", ["", "/v1"])
async def test_its_kind_is_found_and_its_models_are_listed(fleet, server, suffix):
    corral = await fleet.corral(url := server.entry()["url"] + suffix)
    (model,) = (await corral.get("/api/tags")).json["models"]
    assert (model["name"], len(model["digest"])) == ("Org/Big-7B:latest", 64)
    shown = (await corral.post("/api/show", {"model": "org/big-7b"})).json
    assert shown["model_info"]["unknown.context_length"] == 8192
    assert (await corral.chat(model="org/big-7b")).answer.text == "Hello"
    assert server.asked[0]["model"] == "Org/Big-7B"
    checked = await run_corral("check", url)
    assert (checked.returncode, "OpenAI-compatible" in checked.stdout) == (0, True)


async def test_a_request_is_translated_whole(alone, server):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "user", "content": "Where is this?", "images": [PIXEL]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "rain", "tool_name": "weather"},
    ]
    options = {"temperature": 0, "seed": 3, "stop": ["."], "num_predict": 9, "num_thread": 4}
    asked = {"messages": messages, "tools": TOOLS, "format": "json", "think": False}
    assert (await alone.post("/api/chat", {"model": "m", "options": options} | asked)).status == 200
    (sent,) = server.asked
    assert (sent["temperature"], sent["seed"], sent["stop"], sent["max_tokens"]) == (0, 3, ["."], 9)
    assert (sent["tools"], sent["chat_template_kwargs"]) == (TOOLS, {"enable_thinking": False})
    assert sent["response_format"]["json_schema"]["schema"] == {"type": "object"}
    question, calling, result = sent["messages"]
    assert f"data:image/png;base64,{PIXEL}" in json.dumps(question["content"])
    assert json.loads(calling["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}
    assert result["tool_call_id"] == calling["tool_calls"][0]["id"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("thought", ["reasoning", "reasoning_content"])
async def test_thought_tool_calls_and_counts_come_back(alone, server, stream, thought):
    server.chunks[:3] = [
        chunk(role="assistant", content=None),
        chunk(**{thought: "Hmm"}),
        call_piece(name="weather", arguments='{"ci'),
        call_piece(arguments='ty": "Oslo"}'),
        chunk("tool_calls"),
    ]
    reply = await alone.chat(tools=TOOLS, stream=stream)
    frames = [json.loads(line) for line in reply.body.splitlines()]
    (call,) = [call for frame in frames for call in frame["message"].get("tool_calls", ())]
    assert (call["function"]["name"], call["function"]["arguments"]) == (
        "weather",
        {"city": "Oslo"},
    )
    assert (reply.answer.thought, reply.answer.text) == ("Hmm", "")
    assert (frames[-1]["prompt_eval_count"], frames[-1]["eval_count"]) == (7, 3)
    assert await alone.metric("corral_tokens_total", kind="completion") == 3


async def test_embeddings_keep_their_order_and_can_be_shortened(alone):
    reply = await alone.post("/api/embed", {"model": "m", "input": ["a", "b"], "dimensions": 2})
    assert reply.json["embeddings"] == [pytest.approx([0.6, 0.8]), [0, 1]]
    assert reply.json["prompt_eval_count"] == 4


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
    ],
)
async def test_what_it_cannot_honour_goes_elsewhere_or_is_named(
    alone, mixed, server, fields, named
):
    refused = await alone.chat(path="/api/generate", **fields)
    assert (refused.status, named in refused.json["error"]) == (400, True)
    assert (await mixed.chat(path="/api/generate", **fields)).backend == "b"
    assert not server.asked
    assert await mixed.metric("corral_failed_attempts_total") == 0


async def test_a_route_that_it_lacks_goes_elsewhere(mixed):
    reply = await mixed.chat(path="/v1/messages")
    assert (reply.backend, reply.answer.is_complete) == ("b", True)


async def test_its_errors_are_in_ollamas_shape_and_its_faults_fail_over(alone, mixed, server):
    server.error = (400, "temperature must be at most 2")
    refused = await alone.chat()
    assert (refused.status, refused.json) == (400, {"error": "temperature must be at most 2"})
    server.error = (500, "the engine is dead")
    assert (await mixed.chat()).backend == "b"


@pytest.mark.parametrize("ending", [[], ["[DONE]"], [{"error": {"message": "out of memory"}}]])
async def test_a_cut_answer_is_never_called_complete(mixed, server, ending):
    server.chunks[2:] = ending
    assert (await mixed.chat(stream=False)).backend == "b"
    cut = await mixed.chat(headers={"X-Corral-Backend": "a"})
    assert "error" in json.loads(cut.body.splitlines()[-1])


async def test_changes_skip_it_and_say_so(alone, mixed):
    pulled = await mixed.post("/api/pull", {"model": "m"})
    assert b"skipping a, which is not an Ollama server" in pulled.body
    assert json.loads(pulled.body.splitlines()[-1])["status"] == "success"
    refused = await alone.request("DELETE", "/api/delete", {"model": "m"})
    assert (refused.status, "not an Ollama server" in refused.json["error"]) == (400, True)
    assert not (await mixed.status())["problems"]


async def test_pipelines_conversations_and_batches_work_on_it(fleet, server, tmp_path):
    steps = [{"name": "one", "model": "m", "prompt": "{{ input }}"}]
    entry = server.entry(rename={"Org/Big-7B": "m"})
    corral = await fleet.corral(entry, pipelines={"p": {"steps": steps}})
    assert (await corral.chat(model="p")).answer.text == "Hello"
    for _ in range(2):
        await corral.chat(headers={"X-Corral-Conversation": "c"})
    assert [each["content"] for each in server.asked[-1]["messages"]] == ["hi", "Hello", "hi"]
    (tmp_path / "in.csv").write_text("text\nfirst\nsecond\n")
    arguments = ["in.csv", "--output", "out.csv", "--model", "m", "--prompt", "{{ row.text }}"]
    done = await run_corral("batch", *arguments, "--url", corral.url)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out.csv").read_text().count("Hello") == 2


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("reason", ["abort", "error"])
async def test_an_answer_that_the_server_gave_up_on_is_not_complete(alone, server, reason, stream):
    server.chunks[2] = chunk(reason)
    reply = await alone.chat(stream=stream)
    assert b'"done":true' not in reply.body
    assert reason in reply.body.decode()


async def test_a_filtered_answer_says_so(alone, server):
    server.chunks[2] = chunk("content_filter")
    assert (await alone.chat(stream=False)).json["done_reason"] == "content_filter"


async def test_a_stream_is_read_as_openais_client_reads_it(alone, server):
    with_id = json.dumps(chunk(content="Hello")) + "\nid: 1"
    server.chunks = [{"model": "", "choices": []}, with_id, chunk("stop")]
    answer = (await alone.chat()).answer
    assert (answer.text, answer.is_complete) == ("Hello", True)


@pytest.mark.parametrize("arguments", ["", '{"city": "Os'])
async def test_a_tool_call_that_the_limit_cut_is_left_out(alone, server, arguments):
    server.chunks = [call_piece(name="weather", arguments=arguments), chunk("length"), "[DONE]"]
    reply = (await alone.chat(stream=False, tools=TOOLS)).json
    assert (reply["done_reason"], reply["message"].get("tool_calls")) == ("length", None)


@pytest.mark.parametrize("seed", range(50))
def test_tool_calls_in_any_pieces_are_those_that_openais_client_assembles(seed):
    random, deltas = Random(seed), [{"role": "assistant"}]

    def cut(text):
        places = sorted(random.sample(range(1, len(text)), random.randrange(3)))
        return [text[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]

    for index in range(random.randint(1, 3)):
        pieces = [{"id": each, "function": {}} for each in cut(f"call_{index}")]
        pieces += [{"function": {"name": each}} for each in cut(f"weather{index}")]
        pieces += [{"function": {"arguments": each}} for each in cut(f'{{"n": "é{index}"}}')]
        pieces[0] |= {"type": "function"}
        deltas += [{"tool_calls": [{"index": index} | each]} for each in pieces]
    head = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    chunks = [head | each for each in (*(chunk(**each) for each in deltas), chunk("tool_calls"))]

    theirs, ours = ChatCompletionStreamState(), StreamTranslator("m", 0)
    for each in chunks:
        theirs.handle_chunk(ChatCompletionChunk.model_validate(each))
    body = "".join(f"data: {json.dumps(each)}\n\n" for each in chunks).encode()
    calls = joined([e for part in (*cut(body), b"") for e in ours.events(part, 1)]).tool_calls
    assert [(e["id"], e["function"]["name"], e["function"]["arguments"]) for e in calls] == [
        (e.id, e.function.name, json.loads(e.function.arguments))
        for e in theirs.current_completion_snapshot.choices[0].message.tool_calls
    ]


async def test_keys_in_any_case_mean_what_they_do_to_ollama(alone, server):
    call = {"Function": {"Name": "weather", "Arguments": {"City": "Oslo"}}}
    schema = {"Type": "object", "Required": None, "Properties": {"City": {"Type": "string"}}}
    body = {
        "Model": "m",
        "Messages": [
            {"Role": "user", "Content": "Hi", "Images": None},
            {"Role": "assistant", "Content": None, "Tool_Calls": [call]},
        ],
        "Tools": [{"Type": "function", "Function": {"Name": "weather", "Parameters": schema}}],
    }
    assert (await alone.post("/api/chat", body)).status == 200
    question, answer = server.asked[0]["messages"]
    assert question == {"role": "user", "content": "Hi"}
    assert answer["tool_calls"][0]["function"] == {
        "name": "weather",
        "arguments": '{"City": "Oslo"}',
    }
    parameters = {"type": "object", "properties": {"City": {"type": "string"}}}
    assert server.asked[0]["tools"][0]["function"] == {"name": "weather", "parameters": parameters}


@pytest.mark.parametrize(
    ("path", "empty"),
    [
        ("/api/embed", {"embeddings": [[]]}),
        ("/v1/embeddings", {"data": [{"object": "embedding", "embedding": [], "index": 0}]}),
    ],
)
async def test_a_vector_with_no_numbers_is_asked_for_elsewhere(fleet, path, empty):
    a, b = await fleet.backend("embed"), await fleet.backend("embed")

    async def answer(_):
        return web.json_response(empty)

    corral = await fleet.corral(a, b.entry(tier=1))
    a.answer_with(answer, path)
    assert (await corral.post(path, {"model": "embed", "input": "x"})).backend == "b"


@pytest.mark.parametrize(("owner", "limit"), [("vllm", None), ("sglang", 8192 - 2 - 8)])
async def test_raw_text_has_no_limit_of_sixteen_tokens(fleet, server, owner, limit):
    server.listed["owned_by"] = owner
    corral = await fleet.corral(server.entry())
    await corral.chat("hi", "/api/generate", model="Org/Big-7B", raw=True)
    assert server.asked[0]["max_tokens"] == limit


@pytest.mark.parametrize(
    ("owner", "penalty"),
    [
        ("vllm", "repetition_penalty"),
        ("sglang", "repetition_penalty"),
        ("llamacpp", "repeat_penalty"),
    ],
)
async def test_sampling_options_go_by_the_servers_own_names(fleet, server, owner, penalty):
    server.listed["owned_by"] = owner
    corral = await fleet.corral(server.entry())
    await corral.chat(model="Org/Big-7B", options={"top_k": 3, "min_p": 0.1, "repeat_penalty": 1.2})
    assert server.asked[0].items() >= {"top_k": 3, "min_p": 0.1, penalty: 1.2}.items()


async def test_a_server_of_no_known_make_is_not_sent_options_that_it_may_drop(fleet, server):
    server.listed = {"id": "m"}
    reply = await (await fleet.corral(server.entry())).chat(options={"top_k": 3})
    assert (reply.status, "top_k" in reply.json["error"], server.asked) == (400, True, [])


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("owner", "message"),
    [
        ("vllm", '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'),
        ("vllm", "Org/Big-7B is not a multimodal model"),
        ("vllm", "'max_tokens' or 'max_completion_tokens' is too large: 32000."),
        ("sglang", "Requested token count exceeds the model's maximum context length of 8192"),
        (
            "sglang",
            "The input (900 tokens) is longer than the model's context length (512 tokens).",
        ),
    ],
)
async def test_what_only_this_server_refuses_is_tried_on_another(
    fleet, server, owner, message, path
):
    server.listed["owned_by"], server.error = owner, (400, message)
    ollama = await fleet.backend()
    corral = await fleet.corral(server.entry(rename={"Org/Big-7B": "m"}), ollama.entry(tier=2))
    assert ((await corral.chat(path=path)).backend, len(server.asked)) == ("b", 1)


async def test_a_stream_that_is_passed_on_needs_no_done_and_may_not_be_aborted(alone, server):
    server.chunks = [chunk(content="Hello"), chunk("stop")]
    answer = (await alone.chat(path="/v1/chat/completions")).answer
    assert (answer.text, answer.is_complete) == ("Hello", True)
    server.chunks = [chunk(content="Hel"), chunk("abort"), "[DONE]"]
    assert "abort" in (await alone.chat(path="/v1/chat/completions")).answer.error


async def test_a_template_that_prints_arguments_as_they_come_shows_no_escapes(alone, server):
    call = {"function": {"name": "weather", "arguments": {"city": "東京"}}}
    result = {"role": "tool", "content": "rain"}
    await alone.chat(messages=[{"role": "assistant", "tool_calls": [call]}, result])
    (sent,) = server.asked[0]["messages"][0]["tool_calls"]
    assert sent["function"]["arguments"] == '{"city": "東京"}'


async def test_a_whole_reply_that_was_aborted_is_asked_for_elsewhere(fleet):
    a, b = await fleet.other(SimulatedOpenAI), await fleet.backend()
    corral = await fleet.corral(a, b.entry(tier=1))

    async def abort(_):
        return web.json_response({"choices": [{"message": {}, "finish_reason": "abort"}]})

    a.answer_with(abort)
    assert (await corral.chat(path="/v1/chat/completions", stream=False)).backend == "b"


@pytest.mark.parametrize("how", ["listed", "set"])
async def test_vision_is_found_or_can_be_set(fleet, server, how):
    if how == "listed":
        server.listed["architecture"] = {"input_modalities": ["text", "image"]}
    corral = await fleet.corral(server.entry(capabilities=["vision"] * (how == "set")))
    shown = (await corral.post("/api/show", {"model": "Org/Big-7B"})).json
    assert shown["capabilities"] == ["completion", "tools", "vision"]


@pytest.mark.parametrize("said", [{"max_model_len": 777}, {"meta": {"n_ctx": 777}}])
async def test_its_context_stays_in_the_list_of_models(fleet, server, said):
    server.listed = {"id": "m"} | said
    (model,) = (await (await fleet.corral(server.entry())).get("/v1/models")).json["data"]
    assert model["max_model_len"] == 777


@pytest.mark.parametrize("own", ["/models/big.gguf", "big.gguf", r"C:\my models\big.gguf", "a@q4"])
@pytest.mark.parametrize("is_renamed", [False, True])
async def test_a_client_keeps_the_name_that_it_used_there_or_none(fleet, server, own, is_renamed):
    server.listed["id"] = own
    corral = await fleet.corral(server.entry(rename={own: "m"} if is_renamed else {}))
    for name in (own, None):
        assert (await corral.chat(path="/v1/chat/completions", model=name)).answer.text == "Hello"
    assert [each["model"] for each in server.asked] == [own, own]
    assert (await corral.chat(path="/v1/chat/completions", model="another")).status == 404


async def test_a_servers_own_name_gives_no_right_to_the_model(fleet, server):
    clients = [{"name": "ana", "key": "k", "models": ["Org/*"]}]
    corral = await fleet.corral(server.entry(rename={"Org/Big-7B": "m"}), clients=clients)
    assert (await corral.chat(model="Org/Big-7B", headers={"X-Api-Key": "k"})).status == 403


async def test_an_aliass_options_do_not_hide_what_the_server_can_do(fleet, server):
    aliases = {"long": {"target": "Org/Big-7B", "options": {"num_ctx": 8192, "top_k": 5}}}
    corral = await fleet.corral(server.entry(), aliases=aliases)
    own = {"n": 2, "tool_choice": "required", "tools": TOOLS, "guided_regex": "a+"}
    reply = await corral.chat(path="/v1/chat/completions", model="long", **own)
    assert server.asked[0].items() >= (own | {"top_k": 5}).items()
    assert "x-corral-degraded" not in reply.headers
    assert (await corral.chat(path="/v1/messages", model="long")).answer.text == "Hello"


async def test_a_route_that_it_lacks_loses_no_choice_of_tool_or_format(fleet, server):
    aliases = {"long": {"target": "Org/Big-7B", "options": {"num_ctx": 8192}}}
    corral = await fleet.corral(server.entry(), aliases=aliases)
    asked = {"input": "Hi", "model": "long", "tools": [{"type": "function", "name": "f"}]}
    as_json = {"text": {"format": {"type": "json_object"}}}
    await corral.post("/v1/responses", asked | as_json | {"tool_choice": "none"})
    assert "tools" not in server.asked[0]
    assert server.asked[0]["response_format"]["json_schema"]["schema"] == {"type": "object"}
    refused = await corral.post("/v1/responses", asked | {"tool_choice": "required"})
    assert (refused.status, "tool_choice" in refused.answer.error) == (400, True)


async def test_dimensions_are_heeded_on_v1_although_llama_cpp_ignores_them(fleet, server):
    server.listed["owned_by"] = "llamacpp"
    corral = await fleet.corral(server.entry(rename={"Org/Big-7B": "m"}))
    reply = await corral.post("/v1/embeddings", {"model": "m", "input": [*"ab"], "dimensions": 2})
    vectors = [each["embedding"] for each in reply.json["data"]]
    assert vectors == [pytest.approx([0.6, 0.8]), [0, 1]]
    assert (reply.json["model"], reply.json["usage"]["prompt_tokens"]) == ("m", 4)


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("given", "indexes", "status"),
    [
        (["a", "b"], [0], 502),
        (["a", "b"], [1, 1], 502),
        ("a", [0, 1], 502),
        (["a", "b"], [None, None], 200),
        ([7, 8, 9], [0], 200),
    ],
)
async def test_each_input_gets_one_vector_or_the_call_fails(fleet, given, indexes, status):
    async def answer(_):
        numbered = ({} if each is None else {"index": each} for each in indexes)
        return web.json_response({"data": [each | {"embedding": [1, 2]} for each in numbered]})

    corral = await fleet.corral(a := await fleet.other(SimulatedOpenAI))
    a.answer_with(answer)
    assert (await corral.post("/api/embed", {"model": "m", "input": given})).status == status


async def test_a_route_that_it_lacks_drops_no_field_unseen(fleet, server):
    aliases = {"long": {"target": "Org/Big-7B", "options": {"num_ctx": 8192}}}
    corral = await fleet.corral(server.entry(), aliases=aliases)
    asked = {"input": "Hi", "model": "long", "tools": [{"type": "function", "name": "f"}]}
    own = {"parallel_tool_calls": False, "min_p": 0.1, "guided_regex": "a+"}
    assert (await corral.post("/v1/responses", asked | own)).answer.text == "Hello"
    assert server.asked[0].items() >= own.items()
    refused = await corral.post("/v1/responses", asked | {"conversation": "conv_1"})
    assert (refused.status, "`conversation`" in refused.answer.error) == (400, True)
