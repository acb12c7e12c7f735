import asyncio
import json
from urllib.parse import quote

import pytest
from aiohttp import web

from simulator.answers import CHATTING, body_for
from simulator.inference import Sabotage
from simulator.language import answer_to
from simulator.other_servers import SimulatedLlamaCpp, SimulatedOpenAI
from simulator.spec import NEW
from tests.support.fleet import open_stream
from tests.support.processes import run_corral
from tests.support.waiting import eventually

ID = {"X-Corral-Conversation": "one"}
V1 = "/v1/chat/completions"


def said(messages):
    return [(message["role"], message["content"]) for message in messages]


async def stored(corral, name="one", headers=None):
    return await corral.get(f"/corral/conversations/{quote(name, safe='')}", headers)


@pytest.fixture
async def a(fleet):
    return await fleet.backend("m", "n", slots=9)


@pytest.fixture
async def corral(fleet, a):
    return await fleet.corral(a.entry(slots=9))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("first", CHATTING)
@pytest.mark.parametrize("second", CHATTING)
async def test_a_later_turn_needs_only_its_message_on_any_route(corral, a, first, second, stream):
    opening = body_for(first, "one", stream=stream, limit=3, system="Be brief")
    if "messages" in opening:
        opening["messages"].insert(0, {"role": "system", "content": opening.pop("system")})
    reply = (await corral.post(first, opening, ID)).answer
    later = await corral.chat("two", second, ID, stream=stream, model=None)
    assert (later.answer.is_complete, len(later.answer.text.split())) == (True, 3)
    assert ("response" in later.answer.frames[0]) == (second == "/api/generate")

    history = [("system", "Be brief"), ("user", "one"), ("assistant", reply.text), ("user", "two")]
    assert said(a.bodies(V1 if second == V1 else "/api/chat")[-1]["messages"]) == history
    shown = (await stored(corral)).json
    assert said(shown["messages"]) == [*history, ("assistant", later.answer.text)]
    assert (shown["id"], shown["model"], shown["state"], shown["backend"]) == (
        "one",
        "m",
        "active",
        "a",
    )


async def test_the_model_options_and_system_prompt_can_change(corral, a):
    def messages(system):
        return [{"role": "system", "content": system}, {"role": "user", "content": "hi"}]

    await corral.chat(headers=ID, messages=messages("old"), options={"seed": 1, "top_k": 1})
    await corral.chat(headers=ID, messages=messages("new"), options={"seed": 2}, model="n")
    await corral.chat(headers=ID, model="")
    last = a.bodies()[-1]
    assert (last["model"], last["options"]) == ("n", {"seed": 2, "top_k": 1})
    assert [text for role, text in said(last["messages"]) if role == "system"] == ["new"]
    assert a.log[-1].body.count(b'"messages"') == 1, "Go would merge two lists"


async def test_images_and_tool_calls_are_kept_across_dialects(corral, a):
    call = {"id": "c1", "function": {"name": "look", "arguments": {"at": None}}}

    async def call_a_tool(_):
        message = {"role": "assistant", "content": "", "thinking": "hm", "tool_calls": [call]}
        return web.json_response({"message": message, "done": True})

    a.answer_with(call_a_tool, "/api/chat")
    await corral.chat(headers=ID, messages=[{"role": "user", "content": "see", "images": ["QQ=="]}])
    result = {"role": "tool", "tool_call_id": "c1", "content": "a cat"}
    await corral.chat(path=V1, headers=ID, messages=[result], unknown_field=1)  # so untranslated
    image, calling, _ = a.bodies(V1)[-1]["messages"]
    assert image["content"][1]["image_url"]["url"].endswith("base64,QQ==")
    assert calling["tool_calls"][0]["function"]["arguments"] == '{"at": null}'
    image, calling, kept_result, _ = (await stored(corral)).json["messages"]
    assert (image["images"], calling["tool_calls"], kept_result) == (["QQ=="], [call], result)


async def test_failed_abandoned_and_plain_requests_leave_no_trace(corral, a, tmp_path):
    await corral.chat()
    assert (await corral.chat(headers=ID, model="absent")).status == 404
    a.inference.sabotage = Sabotage("cut", 3)
    assert (await corral.chat(headers=ID, format="json")).answer.error
    a.inference.sabotage = Sabotage("stall", 3)
    async with corral.stream(headers=ID) as response:
        response.close()
    await eventually(corral.holds_nothing)
    assert (await stored(corral)).status == 404
    assert not [*tmp_path.rglob("conversations*")]
    await corral.chat(headers=ID, stream=False)
    assert [*tmp_path.rglob("conversations*")]


async def test_a_continued_answer_is_stored_whole(corral, a):
    a.inference.sabotage = Sabotage("crash", 3)
    await corral.chat(headers=ID)
    assert (await stored(corral)).json["messages"][1]["content"] == answer_to("hi")


async def test_simultaneous_turns_run_one_after_the_other(corral, a):
    await corral.chats(10, headers=ID)
    assert [len(body["messages"]) for body in a.bodies()] == list(range(1, 20, 2))


async def test_turns_return_to_their_cache_and_the_least_recently_used_gives_way(fleet):
    corral = await fleet.corral(*await fleet.pair())
    for name in "ab":
        await corral.chat(headers={"X-Corral-Backend": name})

    async def turn(name):
        return (await corral.chat(name, headers={"X-Corral-Conversation": name})).backend

    assert [await turn(name) for name in "xyyxxz"] == list("abbaab")
    listed = (await corral.get("/corral/conversations")).json["conversations"]
    places = [(each["id"], each["state"], each["backend"]) for each in listed]
    assert places == [("z", "active", "b"), ("x", "active", "a"), ("y", "stored", None)]


async def test_past_max_size_it_is_refused_and_stays_readable(fleet, a):
    corral = await fleet.corral(a, conversations={"max_size": "1kB"})
    replies = [await corral.chat("x" * 300, headers=ID) for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 413]
    assert "conversations.max_size" in replies[-1].json["error"]
    assert (await stored(corral)).json["turns"] == 2


async def test_a_turn_does_not_bring_back_what_was_deleted_under_it(corral, a):
    await corral.chat(headers=ID)
    gate, turn = a.hold(), asyncio.create_task(corral.chat(headers=ID))
    await eventually(lambda: len(a.log) == 2)
    await corral.request("DELETE", "/corral/conversations/one")
    gate.set()
    assert "deleted" in (await turn).answer.error
    assert (await stored(corral)).status == 404


async def test_max_age_prunes_by_itself(fleet, a):
    corral = await fleet.corral(a, conversations={"max_age": "200ms"})
    assert (await corral.chat(headers=ID)).answer.is_complete

    async def is_gone():
        return (await stored(corral)).status == 404

    await eventually(is_gone)


async def test_what_cannot_be_a_turn_is_refused_with_the_reason(corral):
    for reply, cause in [
        (await corral.chat(path="/v1/messages", headers=ID), "works only on"),
        (await corral.chat(path="/api/generate", headers=ID, raw=True), "raw cannot"),
        (await corral.chat(headers=ID, model=None), "model is required"),
        (await corral.chat(headers=ID, messages="hi"), "list of objects"),
        (await corral.chat(headers={"X-Corral-Conversation": "x" * 257}), "limit of 256"),
    ]:
        assert (reply.status, cause in reply.body.decode()) == (400, True)


async def test_each_client_sees_only_its_own(fleet, a):
    clients = [{"name": name, "key": name, "admin": name == "boss"} for name in ("x", "y", "boss")]
    clients[1]["models"] = ["n"]
    corral = await fleet.corral(a, clients=clients)
    x, y, boss = ({"X-Api-Key": client["key"]} for client in clients)
    await corral.chat("mine", headers=ID | x)
    assert [(await stored(corral, headers=who)).status for who in (x, y, boss)] == [200, 404, 200]
    assert (await corral.chat(headers=ID | y, model=None)).status == 400
    assert (await corral.chat(headers=ID | y)).status == 403
    await corral.chat("also one", headers=ID | y, model="n")
    assert len(a.bodies()[-1]["messages"]) == 1

    for path in ("/one?client=x", "?client=x"):
        assert (await corral.get(f"/corral/conversations{path}", y)).status == 403
        assert (await corral.get(f"/corral/conversations{path}", boss)).status == 200
    assert (await stored(corral, headers=boss)).status == 409
    unitless = await corral.post("/corral/conversations/prune?older_than=0.001", headers=y)
    assert "needs a unit" in unitless.json["error"]
    assert (
        await corral.post("/corral/conversations/prune?older_than=0.001ms", headers=y)
    ).json == {"deleted": 1}
    left = (await corral.get("/corral/conversations", boss)).json["conversations"]
    assert [each["client"] for each in left] == ["x"]


async def test_with_no_clients_the_id_is_the_secret_and_stays_out_of_the_log(fleet, a, caplog):
    corral = await fleet.corral(a, admin_networks=[])
    await corral.chat(headers={"X-Corral-Conversation": "hush"})
    assert (await stored(corral, "hush")).status == 200
    assert (await corral.get("/corral/conversations")).status == 403
    assert (await corral.post("/corral/conversations/prune?older_than=1ms")).status == 403
    corral.core.reporter.flush()
    assert "hush" not in str([vars(record) for record in caplog.records])


async def test_the_commands(corral):
    async def command(*arguments):
        done = await run_corral("conversations", *arguments, "--url", corral.url)
        assert done.returncode == 0, done.stderr
        return done.stdout

    for name in ("older", "../a b/é?"):
        await corral.chat("question", headers={"X-Corral-Conversation": name})
    page = await command("list", "--limit", "1")
    assert ("../a b/é?" in page, "older" in page) == (True, False)
    assert "older" in await command("list", "--before", page.split()[-1])
    assert "user: question" in await command("show", "../a b/é?")
    await command("delete", "../a b/é?")
    assert await command("prune", "--older-than", "1ms") == "Deleted 1.\n"


async def test_ids_sent_as_latin_1_stay_apart(corral):
    for name in ("müller", "möller"):
        body = b'{"model": "m", "prompt": "hi", "stream": false}'
        head = f"POST /api/generate HTTP/1.1\r\nX-Corral-Conversation: {name}\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        reader, writer = await corral.send_raw(head.encode("latin-1") + body)
        await reader.readline()
        writer.close()
        assert (await stored(corral, name)).json["turns"] == 1


@pytest.mark.virtual
async def test_restores_that_save_no_reading_are_given_up(fleet):
    box = await fleet.other(SimulatedLlamaCpp, "m", version=NEW)

    async def restore_in_vain(request):
        is_restore = request.query.get("action") == "restore"
        return web.json_response({"n_restored": 500}) if is_restore else None

    box.intercept = restore_in_vain
    corral = await fleet.corral(box)
    for turn in range(12):
        await corral.chat(f"turn {turn}", headers={"X-Corral-Conversation": "abc"[turn % 3]})
    assert sum("restore" in each.path for each in box.log) == 2
    assert "hybrid" in (await corral.status())["warnings"][0]


async def stream_choices(request, choices):
    response = await open_stream(request, "text/event-stream")
    for each in choices:
        await response.write(f"data: {json.dumps({'choices': [each]})}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


@pytest.mark.virtual
async def test_several_choices_are_not_stored_as_one_answer(fleet):
    async def choose(request):
        indexes = range((await request.json())["n"])
        choices = [{"index": n, "delta": {"content": word}} for word in "AB" for n in indexes]
        ends = [{"index": n, "delta": {}, "finish_reason": "stop"} for n in indexes]
        return await stream_choices(request, choices + ends)

    corral = await fleet.corral(a := await fleet.other(SimulatedOpenAI))
    a.answer_with(choose)
    reply = await corral.chat(path=V1, headers=ID, n=2)
    assert said((await stored(corral)).json["messages"])[-1] == ("assistant", "AB")
    assert reply.headers["X-Corral-Degraded"] == "ignored=n"


@pytest.mark.virtual
@pytest.mark.parametrize("stream", [True, False])
async def test_a_turn_is_not_stored_without_a_tool_call_that_the_client_got(fleet, stream):
    async def call_badly(request):
        calls = [{"index": 0, "id": "1", "function": {"name": "find", "arguments": "{'a': 1}"}}]
        key = "delta" if stream else "message"
        choices = [{"index": 0, key: {"tool_calls": calls}, "finish_reason": "tool_calls"}]
        if stream:
            return await stream_choices(request, choices)
        return web.json_response({"choices": choices})

    corral = await fleet.corral(a := await fleet.other(SimulatedOpenAI))
    a.answer_with(call_badly)
    reply = await corral.chat(path=V1, headers=ID, stream=stream)
    assert (await stored(corral)).status == 404
    assert "tool call" in reply.answer.error


async def test_keys_in_any_case_mean_what_they_do_to_ollama(corral, a):
    for system in ("old", "new"):
        messages = [{"Role": "system", "Content": system}, {"Role": "user", "Content": "hi"}]
        await corral.chat(headers=ID, messages=messages)
    sent = [{key.lower(): value for key, value in e.items()} for e in a.bodies()[-1]["messages"]]
    assert [text for role, text in said(sent) if role == "system"] == ["new"]


@pytest.mark.virtual
async def test_one_that_ollamas_dialect_cannot_hold_is_shown_as_it_came(fleet):
    corral = await fleet.corral(await fleet.other(SimulatedOpenAI))
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/cat.png"}}
    asked = {"role": "user", "content": [{"type": "text", "text": "see"}, image]}
    reply = await corral.chat(path=V1, headers=ID, messages=[asked])
    answered = {"role": "assistant", "content": reply.answer.text}
    assert (await stored(corral)).json.get("messages") == [asked, answered]
