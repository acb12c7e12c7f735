"""Reranking, on simulated servers. `tests/real/test_llama_cpp.py` has the real one."""

import pytest
from aiohttp import web

from simulator.language import embed
from simulator.other_servers import SimulatedLlamaCpp, SimulatedOpenAI
from simulator.wire import Refusal

pytestmark = pytest.mark.virtual
TEXTS = ["one", "two", "three"]
ASKED = {"model": "rerank", "query": "q", "documents": TEXTS}
BEST_FIRST = sorted(range(3), key=lambda index: -embed(TEXTS[index])[0])


def order(reply):
    return [each["index"] for each in reply.json["results"]]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
async def test_it_goes_to_a_backend_that_can_and_is_retried_and_counted(fleet, path):
    ollama = await fleet.backend("rerank")
    failing, sound = [await fleet.other(SimulatedLlamaCpp, "rerank") for _ in range(2)]
    failing.refusal = Refusal(500, "something new")
    corral = await fleet.corral(ollama, failing.entry(tier=1), sound.entry(tier=2))
    reply = await corral.post(path, ASKED)
    assert (reply.backend, order(reply)) == ("c", BEST_FIRST)
    assert (await corral.get("/corral/usage")).json["usage"][0]["prompt_tokens"] == 3


async def test_sglangs_bare_list_gets_the_usual_shape_and_a_short_one_is_an_error(fleet):
    corral = await fleet.corral(a := await fleet.other(SimulatedOpenAI, "rerank"))
    scores = [{"index": index, "score": index} for index in range(3)]

    async def answer(_):
        return web.json_response(scores)

    a.answer_with(answer)
    reply = await corral.post("/v1/rerank", ASKED | {"top_n": 2, "max_tokens_per_doc": 9})
    assert (order(reply), reply.headers["x-corral-degraded"]) == (
        [2, 1],
        "ignored=max_tokens_per_doc",
    )
    scores.pop()
    assert (await corral.post("/v1/rerank", ASKED)).status == 502


@pytest.mark.parametrize(("model", "status"), [("m", 400), ("missing", 404)])
async def test_if_nothing_can_rerank_the_error_says_what_to_run(fleet, model, status):
    corral = await fleet.corral(await fleet.backend(), await fleet.other(SimulatedLlamaCpp, "m"))
    reply = await corral.post("/v1/rerank", ASKED | {"model": model})
    assert (reply.status, "llama-server --reranking" in reply.answer.error) == (status, True)


@pytest.mark.parametrize(
    "mistake",
    [{"query": 1}, {"documents": "text"}, {"documents": [{"title": "x"}]}, {"top_n": "2"}],
)
async def test_a_mistake_is_named(fleet, mistake):
    corral = await fleet.corral(await fleet.other(SimulatedLlamaCpp, "rerank"))
    reply = await corral.post("/rerank", ASKED | mistake)
    assert (reply.status, reply.answer.error.split()[0]) == (400, *mistake)
