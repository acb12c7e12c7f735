import asyncio

import pytest
import zstandard

from app.http import exchange, protocol
from tests.support.waiting import eventually

HEAD = b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture
async def corral(fleet):
    limits = {"max_body": "100kB", "max_buffered": "250kB"}
    return await fleet.corral(await fleet.backend(), limits=limits)


async def test_a_body_over_the_limit_is_refused_however_it_comes(corral):
    async def chunked():
        for _ in range(200):
            yield b" " * 1000

    reader, writer = await corral.send_raw(HEAD % 10**12)
    assert b"413" in await reader.readline(), "before any of it is sent"
    writer.close()
    assert "limits.max_body" in (await corral.post("/api/chat", chunked())).json["error"]
    bomb = zstandard.compress(b" " * 10**8)
    assert (await corral.post("/v1/responses", bomb, {"Content-Encoding": "zstd"})).status == 413
    assert (await corral.chat("x" * 99_000)).status == 200


async def test_all_bodies_together_have_a_limit(corral):
    uploads = [await corral.send_raw(HEAD % 99_000 + b" " * 90_000) for _ in range(2)]
    await eventually(lambda: corral.core.buffers.used == 180_000)
    refused = await corral.chat("x" * 90_000)
    assert (refused.status, "max_buffered" in refused.json["error"]) == (503, True)
    for _, writer in uploads:
        writer.close()
    await eventually(corral.holds_nothing)
    assert (await corral.chat("x" * 90_000)).status == 200


async def test_an_upload_that_trickles_is_refused(corral, monkeypatch):
    monkeypatch.setattr(exchange, "UPLOAD_GRACE", 0.2)
    reader, writer = await corral.send_raw(HEAD % 5000)
    status_line = asyncio.create_task(reader.readline())
    for _ in range(400):
        if not (await asyncio.wait([status_line], timeout=0.05))[0]:
            writer.write(b" ")
    assert b"408" in status_line.result()
    writer.close()


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHo"])
@pytest.mark.parametrize("is_second_request", [False, True])
async def test_a_head_that_never_ends_is_dropped(corral, monkeypatch, sent, is_second_request):
    monkeypatch.setattr(protocol, "HEAD_TIMEOUT", 0.3)
    reader, writer = await corral.send_raw(b"GET / HTTP/1.1\r\n\r\n" * is_second_request)
    if is_second_request:
        await reader.readuntil(b"running")
        sent = sent or b"G"
    writer.write(sent)
    await asyncio.wait_for(reader.read(), 20)
    assert reader.at_eof()
    writer.close()


async def test_a_huge_head_is_refused(corral):
    reader, writer = await corral.send_raw(b"GET / HTTP/1.1\r\nX: " + b"x" * protocol.MAX_HEAD)
    assert b"400" in await reader.readline()
    writer.close()


async def test_made_up_model_names_add_no_series(corral):
    async def series():
        return {(sample.name, *sample.labels.items()) for sample in await corral.samples()}

    async def ask(numbers):
        for number in numbers:
            assert (await corral.chat(model=f"made-up-{number}")).status == 404

    await ask([0])
    before = await series()
    await asyncio.gather(*(ask(range(start, 400, 20)) for start in range(20)))
    assert await series() == before
