"""What particular clients send, and the proxies in front of them."""

import asyncio
import json
from base64 import b64encode

import ollama
import openai
import pytest

from app.settings.certificates import server_context
from simulator.answers import GENERATING, Answer, body_for
from simulator.language import answer_to
from simulator.wire import Refusal
from tests.support.certificates import self_signed
from tests.support.real import ollama_cli
from tests.support.waiting import eventually

QUESTION = [{"role": "user", "content": "hi"}]
WHOLE = json.dumps(body_for("/api/chat", stream=False)).encode()
JAVA_17 = (
    b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
    b"Upgrade: h2c\r\nUser-Agent: Java-http-client/17\r\n"
)
CODEX_TOOLS = [
    {"type": "function", "name": "exec_command", "strict": False, "parameters": {"default": None}},
    {"type": "web_search", "external_web_access": False},
]


async def read_reply(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))


@pytest.mark.parametrize(
    "offer", [JAVA_17, b"Connection: upgrade\r\nUpgrade: websocket\r\n"], ids=["h2c", "websocket"]
)
@pytest.mark.parametrize("framing", ["length", "chunks", "apart"])
async def test_an_offer_to_upgrade_is_ignored(fleet, offer, framing):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    head, body = b"Content-Length: %d\r\n" % len(WHOLE), WHOLE
    if framing == "chunks":
        head, body = b"Transfer-Encoding: chunked\r\n", b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    head = b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\n" + offer + head + b"\r\n"
    reader, writer = await corral.send_raw(b"")
    for _ in range(2):  # the connection stays usable
        writer.write(head)
        await asyncio.sleep(0.05 * (framing == "apart"))
        writer.write(body)
        assert Answer(await read_reply(reader)).text == answer_to("hi")
    writer.close()
    assert "upgrade" not in str(a.log[0].headers).lower()


@pytest.mark.parametrize("path", ["/api/chat", "/v1/messages"])
async def test_http_1_0_gets_a_plain_stream(fleet, path):
    corral, body = await fleet.corral(await fleet.backend()), json.dumps(body_for(path)).encode()
    head = f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await corral.send_raw(head.encode() + body)
    head, _, stream = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert b"chunked" not in head
    assert (Answer(stream).text, Answer(stream).is_complete) == (answer_to("hi"), True)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("allow_cloud", [False, True])
async def test_web_search_among_other_tools_is_removed_unless_allowed(fleet, path, allow_cloud):
    a = await fleet.backend()
    corral = await fleet.corral(a, allow_cloud=allow_cloud)
    reply = await corral.chat(path=path, tools=CODEX_TOOLS)
    assert reply.answer.is_complete
    assert a.bodies(path)[0]["tools"] == CODEX_TOOLS[: 1 + allow_cloud]
    assert reply.headers.get("X-Corral-Degraded") == (None if allow_cloud else "tool=web_search")


async def test_a_key_may_be_a_basic_password_and_probes_need_none(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a, clients=[{"name": "r", "key": "k:ey"}])
    for credentials, status in ((b"anyone:k:ey", 200), (b"k:ey", 401), (b"\xff:\xff", 401)):
        headers = {"Authorization": f"Basic {b64encode(credentials).decode()}"}
        assert (await corral.chat(headers=headers)).status == status
    assert (await corral.chat(headers={"Authorization": "Basic é"})).status == 401
    assert (await corral.get("/api/version")).json == {"version": a.spec.version}


async def test_a_private_certificate_is_explained_and_can_be_trusted(fleet):
    (cert, key), a = self_signed(), await fleet.backend()
    await a.kill()
    await a.start(server_context(cert, key))
    url = a.url.replace("http", "https")
    (backend,) = (await (await fleet.corral(url)).status())["backends"]
    assert "self-signed" in backend["reason"].replace("self signed", "self-signed")
    assert "`ca`" in backend["reason"]
    assert (await (await fleet.corral({"url": url, "ca": cert})).chat()).answer.is_complete


@pytest.fixture
async def slow(fleet):
    """Silent before each answer, and between its tokens."""
    a = await fleet.backend(
        "think", seconds_before_slot=0.15, tokens_per_second=20, answer_tokens=3, thought_tokens=1
    )
    return a, await fleet.corral(a, timeouts={"heartbeat": "20ms"})


@pytest.mark.parametrize("path", GENERATING)
async def test_a_waiting_stream_gets_heartbeats_and_a_later_error_in_its_dialect(slow, path):
    a, corral = slow
    gate, a.refusal = a.hold(), Refusal(400, "invalid options")
    async with corral.stream(path=path, model="think") as response:
        beats = b"".join([await response.content.readline() for _ in range(4)])
        gate.set()
        answer = Answer(beats + await response.read())
    assert (response.status, answer.text) == (200, "")
    assert "invalid options" in answer.error
    assert path.startswith("/v1") or b"\n\n" not in beats


async def test_only_streams_get_heartbeats(slow):
    _, corral = slow
    assert (await corral.chat(model="think", stream=False)).json["done"]
    loaded = await corral.post("/api/generate", {"model": "think"})
    assert loaded.answer.frames[-1]["done_reason"] == "load"


async def test_heartbeats_stay_out_of_a_conversation(slow):
    a, corral = slow
    for _ in range(2):
        await corral.chat(
            path="/api/generate", model="think", headers={"X-Corral-Conversation": "c"}
        )
    assert a.bodies()[1]["messages"][1]["content"] == answer_to("hi", 3)


async def test_real_clients_do_not_notice_heartbeats(anthropic, slow):
    _, corral = slow
    asked, expected = {"model": "think", "messages": QUESTION}, answer_to("hi", 3)
    async with (
        ollama.AsyncClient(corral.url) as native,
        openai.AsyncOpenAI(base_url=f"{corral.url}/v1", api_key="-") as v1,
        anthropic.AsyncAnthropic(base_url=corral.url, api_key="-") as claude,
    ):
        parts = [part.message.content async for part in await native.chat(**asked, stream=True)]
        assert ("".join(parts), len(parts) > 5) == (expected, True)
        chunks = await v1.chat.completions.create(**asked, stream=True)
        assert "".join([chunk.choices[0].delta.content async for chunk in chunks]) == expected
        async with v1.responses.stream(model="think", input="hi") as stream:
            assert (await stream.get_final_response()).output_text == expected
        async with claude.messages.stream(**asked, max_tokens=9) as stream:
            assert await stream.get_final_text() == expected
    done = await ollama_cli(corral.url, "run", "think", "hi", "--hidethinking")
    assert (done.returncode, done.stdout.strip()) == (0, expected)
    await eventually(corral.is_idle)
