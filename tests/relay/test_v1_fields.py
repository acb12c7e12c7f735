"""What Ollama would overlook in a `/v1` request is honoured, or named."""

import json

import pytest

from simulator.language import CALL_A_TOOL
from simulator.spec import MIDDLE, NEW, OLD

pytestmark = pytest.mark.virtual
TOOLS = [{"type": "function", "name": name, "function": {"name": name}} for name in "fg"]
CHOICES = {
    "/v1/chat/completions": ("none", {"type": "function", "function": {"name": "g"}}, "required"),
    "/v1/responses": ("none", {"type": "function", "name": "g"}, "required"),
    "/v1/messages": ({"type": "none"}, {"type": "tool", "name": "g"}, {"type": "any"}),
}
SCHEMA = {"type": "object", "required": ["a"]}
either_name = pytest.mark.parametrize("model", ["m", "alias"])


@pytest.fixture
async def a(fleet):
    return await fleet.backend("m", "think")


@pytest.fixture
async def corral(fleet, a):
    long = {"options": {"num_ctx": 8192}}
    aliases = {"alias": {"target": "m"} | long, "thinker": {"target": "think"} | long}
    return await fleet.corral(a, aliases=aliases)


def degraded(reply):
    return reply.headers.get("x-corral-degraded")


@either_name
@pytest.mark.parametrize("path", CHOICES)
async def test_a_choice_of_tool_is_honoured_or_named(corral, path, model):
    replies = [
        await corral.chat(CALL_A_TOOL, path, model=model, tools=TOOLS, tool_choice=choice)
        for choice in CHOICES[path]
    ]
    assert [(each.answer.calls, degraded(each)) for each in replies] == [
        ([], None),
        (["g"], None),
        (["f"], "ignored=tool_choice"),
    ]


@either_name
async def test_only_fields_that_ask_for_something_are_named(corral, model):
    path, nothing = "/v1/chat/completions", {"n": 1, "logit_bias": {}, "user": "ana"}
    assert degraded(await corral.chat(path=path, model=model, **nothing)) is None
    reply = await corral.chat(path=path, model=model, n=2, logit_bias={"5": 1})
    assert degraded(reply) == "ignored=n, ignored=logit_bias"


async def test_a_field_that_a_translation_drops_is_named_if_a_header_can_hold_it(corral):
    fields = {"new_field": 1, "odd\r\nfield": 2}
    assert degraded(await corral.chat(path="/v1/responses", **fields)) is None
    reply = await corral.chat(path="/v1/responses", model="alias", **fields)
    assert degraded(reply) == "ignored=new_field"


@either_name
@pytest.mark.parametrize("field", ["output_config", "output_format"])
async def test_anthropics_output_format_is_honoured(corral, a, model, field):
    wish = {"type": "json_schema", "schema": SCHEMA}
    fields = {field: {"format": wish} if field == "output_config" else wish}
    assert (await corral.chat(path="/v1/messages", model=model, **fields)).answer.is_complete
    assert a.bodies()[0]["format"] == SCHEMA


@either_name
@pytest.mark.parametrize("versions", [[OLD], [MIDDLE], [NEW]])
async def test_max_completion_tokens_is_a_limit_on_every_generation(corral, model):
    reply = await corral.chat(path="/v1/chat/completions", model=model, max_completion_tokens=3)
    assert len(reply.answer.text.split()) == 3


@pytest.mark.parametrize(
    ("path", "fields", "think"),
    [
        ("/v1/responses", {"reasoning": {"effort": "xhigh"}}, "max"),
        ("/v1/chat/completions", {"reasoning_effort": "xhigh"}, "max"),
        ("/v1/messages", {"output_config": {"effort": "low"}}, "low"),
    ],
)
async def test_an_effort_passes_through_an_alias(corral, a, path, fields, think):
    await corral.chat(path=path, model="thinker", **fields)
    assert a.bodies()[0]["think"] == think


def items(reply):
    return reply.answer.frames[-1].get("response", reply.answer.frames[-1])["output"]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_call_in_a_namespace_keeps_it_both_ways(corral, a, stream):
    tools = [{"type": "namespace", "name": "mail", "tools": [{"type": "function", "name": "read"}]}]
    asked = {"path": "/v1/responses", "model": "alias", "tools": tools, "stream": stream}
    call = items(await corral.chat(CALL_A_TOOL, **asked))[-1]
    assert (call["namespace"], call["name"]) == ("mail", "read")
    await corral.chat(**asked, input=[call])
    assert a.bodies()[1]["messages"][0]["tool_calls"][0]["function"]["name"] == "mail.read"


async def test_a_search_for_tools_passes_through_an_alias(corral, a):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    asked = {"path": "/v1/responses", "model": "alias", "tools": tools, "stream": False}
    search = items(await corral.chat(CALL_A_TOOL, **asked))[-1]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    found = [{"type": "namespace", "name": "mail", "tools": [{"type": "function", "name": "read"}]}]
    result = {"type": "tool_search_output", "call_id": search["call_id"], "tools": found}
    await corral.chat(**asked, input=[search, result])
    calling, answer = a.bodies()[1]["messages"]
    assert calling["tool_calls"][0]["function"]["name"] == answer["tool_name"] == "tool_search"
    assert json.loads(answer["content"]) == [{"type": "function", "name": "mail.read"}]


async def test_a_compacted_history_reaches_the_model_and_a_foreign_one_is_refused(corral, a):
    def compacted(content):
        history = [{"type": "compaction", "encrypted_content": content}]
        return corral.chat(path="/v1/responses", model="alias", input=history)

    kept = [{"role": "user", "content": "Go on"}]
    payload = {"type": "ollama_compaction", "version": 1, "summary": "So far", "retained": kept}
    assert (await compacted(json.dumps(payload))).status == 200
    assert [each["content"] for each in a.bodies()[0]["messages"]] == ["", "So far", "Go on"]
    assert (await compacted("gAAAAAB")).status == 400
