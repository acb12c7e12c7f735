"""Tokens count against the backend that made them, however the answer ends."""

import pytest

from simulator.answers import CHATTING, GENERATING
from simulator.inference import Sabotage
from tests.support.fleet import each_generation
from tests.support.waiting import eventually


async def made_by(corral, *names):
    return [await corral.metric("corral_tokens_total", backend=n, kind="completion") for n in names]


@pytest.mark.parametrize("path", CHATTING)
@each_generation
async def test_a_moved_answer(fleet, path):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b.entry(tier=1))
    a.inference.sabotage = Sabotage("cut", 4)
    assert (await corral.chat(path=path)).answer.is_complete
    assert await made_by(corral, "a", "b") == [4, 8]
    assert [each["answer_tokens"] for each in (await corral.status())["recent"]] == [12]
    assert [each["tokens"] for each in (await corral.status())["backends"]][1] == 8


@pytest.mark.parametrize("path", GENERATING)
@each_generation
async def test_a_cut_answer(fleet, path):
    a = await fleet.backend()
    corral = await fleet.corral(a, retries={"resume": False})
    a.inference.sabotage = Sabotage("cut", 4)
    assert (await corral.chat(path=path)).answer.error
    assert await made_by(corral, "a") == [4]


@pytest.mark.parametrize("path", GENERATING)
@each_generation
async def test_a_cancelled_answer(fleet, path):
    a = await fleet.backend()
    corral = await fleet.corral(a)
    a.inference.sabotage = Sabotage("stall", 4)
    reader, writer = await corral.start_raw(path)
    await reader.readuntil(b" simulated")  # the fourth word
    writer.close()
    await eventually(lambda: corral.metric("corral_requests_total", outcome="cancelled"))
    assert await made_by(corral, "a") == [4]
