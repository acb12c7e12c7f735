import asyncio
import gc
from collections import Counter

import aiohttp
import psutil
import pytest
from aiohttp import web

from simulator.wire import cut
from tests.support.fleet import each_generation, line, open_stream
from tests.support.waiting import eventually


async def test_a_line_leaves_as_soon_as_it_is_whole_and_no_sooner(fleet):
    a, client_has_it = await fleet.backend(), asyncio.Event()
    corral = await fleet.corral(a)

    async def wait_after_a_line_and_a_half(request):
        response = await open_stream(request)
        await response.write(line("one") + line(done=True)[:9])
        await client_has_it.wait()
        await response.write(line(done=True)[9:])
        return response

    a.answer_with(wait_after_a_line_and_a_half)
    async with corral.session.post(f"{corral.url}/api/chat", json={"model": "m"}) as response:
        assert await response.content.readany() == line("one")
        client_has_it.set()
        assert await response.read() == line(done=True)
        assert response.headers["X-Accel-Buffering"] == "no"


async def test_odd_splits_and_a_huge_line_pass_byte_for_byte(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    first, last = line("日本"), line("x" * 2**20, True, prompt_eval_count=7, eval_count=4)
    middle = first.index("本".encode()) + 1

    async def split(request):
        response = await open_stream(request)
        for piece in (first[:middle], first[middle:], line("a") + line("b"), last):
            await response.write(piece)
            await asyncio.sleep(0.01)
        return response

    a.answer_with(split)
    assert (await corral.chat()).body == first + line("a") + line("b") + last
    assert await corral.metric("corral_tokens_total", kind="prompt") == 7
    assert await corral.metric("corral_tokens_total", kind="completion") == 4


def flood_from(backend):
    sent = Counter()

    async def flood(request):
        response = await open_stream(request)
        try:
            while sent["MiB"] < 512:
                await response.write(line("x" * 2**14) * 64)
                sent["MiB"] += 1
        finally:
            sent["ended"] = 1

    backend.answer_with(flood)
    return sent


async def test_a_client_that_stops_reading_holds_the_backend_back_and_then_loses_its_slot(fleet):
    a = await fleet.backend()
    corral, sent = await fleet.corral(a, timeouts={"stall": "500ms"}), flood_from(a)
    _, writer = await corral.start_raw()
    await eventually(lambda: sent["ended"])
    assert sent["MiB"] < 100
    await eventually(lambda: corral.metric("corral_requests_total", outcome="cancelled"))
    assert await corral.states() == {"a": "up"}
    writer.close()


@pytest.mark.parametrize("stage", ["queued", "before the first token", "in mid-stream", "whole"])
async def test_hanging_up_frees_the_place_and_the_upstream_connection(fleet, stage):
    slow_prompt = {"prompt_tokens_per_second": 1e-3} if stage == "before the first token" else {}
    a = await fleet.backend(tokens_per_second=50, answer_tokens=100_000, **slow_prompt)
    corral = await fleet.corral(a.entry(slots=1))
    reader, writer = await corral.start_raw(stream=stage != "whole")
    await eventually(lambda: a.in_flight)
    if stage == "queued":
        _, second = await corral.start_raw()
        await eventually(lambda: corral.core.scheduler.queued)
        second.close()
        await eventually(lambda: not corral.core.scheduler.queued)
    if stage == "in mid-stream":
        await reader.readuntil(b'"done":false')
    writer.close()
    await eventually(lambda: not a.in_flight and corral.holds_nothing())
    assert a.served == 1


async def test_thousands_of_hang_ups_leak_nothing(fleet):
    a, b = await fleet.pair(slots=8, tokens_per_second=500, answer_tokens=500)
    corral = await fleet.corral(a.entry(slots=8), b.entry(slots=8), health={"interval": "1h"})

    async def hang_up(number):
        if number % 4 == 0:
            _, writer = await corral.send_raw(
                b"POST /api/chat HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"
            )
        else:
            reader, writer = await corral.start_raw()
            await (reader.readline() if number % 4 == 1 else asyncio.sleep(number % 7 / 1000))
        writer.transport.abort() if number % 3 else writer.close()

    def footprint():
        gc.collect()
        return len(asyncio.all_tasks()), psutil.Process().num_fds()

    await corral.chat(limit=1)
    for report in ("usage", "requests"):  # which open their files
        await corral.get(f"/corral/{report}")
    tasks, sockets = footprint()
    for _ in range(40):
        await asyncio.gather(*map(hang_up, range(50)))
    await eventually(lambda: corral.holds_nothing() and not a.in_flight and not b.in_flight)
    await eventually(lambda: footprint() <= (tasks, sockets))
    assert footprint()[1] <= sockets
    assert await corral.states() == {"a": "up", "b": "up"}


async def test_after_a_mix_of_outcomes_all_is_zero_and_a_burst_splits_evenly(fleet):
    a, b = await fleet.pair(slots=50)
    corral = await fleet.corral(a.entry(slots=50), b.entry(slots=50))

    async def as_asked(request):
        text = await request.text()
        if "reset" in text:
            return cut(request)
        if "hang" in text:
            await asyncio.Event().wait()
        failures = [status for status in (404, 500) if str(status) in text]
        return web.json_response({"error": "no"}, status=failures[0]) if failures else None

    for backend in (a, b):
        backend.answer_with(as_asked)
    for text, status in [("fine", 200), ("404", 404), ("500", 502), ("reset", 502)]:
        assert {(await corral.chat(text)).status for _ in range(5)} == {status}
    _, writer = await corral.start_raw(text="hang")
    writer.close()
    await eventually(corral.holds_nothing)

    gates, before = (a.hold(), b.hold()), len(a.log) + len(b.log)
    burst = asyncio.ensure_future(corral.chats(40))
    await eventually(lambda: len(a.log) + len(b.log) >= before + 40)
    for gate in gates:
        gate.set()
    assert Counter(reply.backend for reply in await burst) == {"a": 20, "b": 20}


async def test_a_hang_up_after_pipelined_requests_ends_them(fleet):
    a = await fleet.backend(tokens_per_second=100, answer_tokens=100_000)
    corral = await fleet.corral(a)
    reader, writer = await corral.start_raw()
    writer.write(b"GET / HTTP/1.1\r\n\r\n")
    await reader.readline()
    writer.transport.abort()
    await eventually(lambda: corral.metric("corral_requests_total", outcome="cancelled"))


async def test_a_large_reply_counts_as_buffered_until_the_client_has_taken_it(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a)

    async def large(_):
        return web.Response(body=b"x" * 2**25)

    a.answer_with(large)
    reader, writer = await corral.start_raw()
    await reader.readline()
    assert corral.core.buffers.used > 2**24
    writer.close()


@each_generation
async def test_an_openai_stream_with_no_usage_still_counts_tokens(fleet):
    corral = await fleet.corral(await fleet.backend())
    await corral.chat(path="/v1/chat/completions")
    assert await corral.metric("corral_tokens_total", kind="completion") == 12


async def test_a_deadline_in_the_middle_of_a_large_reply_breaks_the_connection(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a)

    async def large(_):
        return web.Response(body=b"x" * 2**25)

    a.answer_with(large)
    async with corral.stream(headers={"X-Corral-Timeout": "2s"}) as response:
        await eventually(lambda: corral.metric("corral_requests_total", outcome="timeout"))
        with pytest.raises(aiohttp.ClientError):
            await response.read()


async def test_streams_of_large_frames_still_reveal_slots(fleet):
    async def speak(request):
        response = await open_stream(request)
        for number in range(1000):
            await response.write(line(f"{number} " * 2000))
            await asyncio.sleep(0.02)
        return response

    async def slots():
        (backend,) = (await corral.status())["backends"]
        return backend["models"][0]["slots"] == 2

    (backend := await fleet.backend()).answer_with(speak, "/api/chat")
    corral = await fleet.corral(backend)
    async with corral.stream(), corral.stream():
        await eventually(slots)
