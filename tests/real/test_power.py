import asyncio
import socket

from simulator.answers import Answer
from tests.support.waiting import eventually

PATIENT = {"interval": "200ms", "timeout": "10s"}
STORY = "Write a very long story about a dragon."


async def test_a_pause_in_mid_answer_leaves_it_whole_and_the_server_empty(fleet, real):
    a, b = ({"name": name, "url": server.url} for name, server in real.items())
    corral = await fleet.corral(a | {"keep_loaded": ["smol"]}, b | {"tier": 1}, health=PATIENT)
    direct = fleet.client(a["url"])
    await direct.chat(model="only-a", limit=1)
    await eventually(corral.is_idle)
    async with corral.stream(STORY, model="smol", limit=120) as response:
        beginning = await response.content.readline()
        await corral.post("/corral/backends/a/pause")
        answer = Answer(beginning + await response.read())
    assert answer.is_complete
    assert answer.text.count(answer.text[:20]) == 1, "it started again"
    (stored,) = (await corral.get("/corral/requests")).json["requests"]
    assert [each["backend"] for each in stored["attempts"]] == ["a", "b"]

    async def is_empty():
        return not await direct.model_names("/api/ps")

    await eventually(is_empty)
    await asyncio.sleep(2.5)  # in which `keep_loaded` would load it again
    assert await is_empty()


async def test_a_real_packet_starts_a_real_server_and_the_waiting_chat_is_answered(fleet, own_real):
    server, loop = await own_real(smol="smol"), asyncio.get_running_loop()
    with socket.socket(type=socket.SOCK_DGRAM) as card:
        card.bind(("127.0.0.1", 0))
        card.setblocking(False)
        wake = {"mac": "AA-bb-cc-dd-ee-0f", "address": f"127.0.0.1:{card.getsockname()[1]}"}
        corral = await fleet.corral(
            {"name": "desk", "url": server.url, "wake": wake}, health=PATIENT
        )
        server.kill()
        await eventually(lambda: corral.has_states(desk="down"))
        chat = asyncio.ensure_future(corral.chat(model="smol", limit=4))
        packet = await asyncio.wait_for(loop.sock_recv(card, 1024), 20)
        assert packet == b"\xff" * 6 + bytes.fromhex("aabbccddee0f") * 16
        await asyncio.to_thread(server.start)
        assert (await chat).answer.is_complete
