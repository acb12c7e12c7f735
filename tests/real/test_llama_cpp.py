"""llama.cpp's server as people start it: with its default flags, a key, as a router, to rerank."""

import asyncio

import ollama
import openai
import pytest

from simulator.answers import Answer
from simulator.real import weights
from simulator.reranker import write_reranker
from tests.support.conversations import Talker, take_turns
from tests.support.processes import run_corral
from tests.support.waiting import eventually

PATIENT = {"interval": "200ms", "timeout": "5s"}
STORY = "Write a very long story about a dragon."


@pytest.fixture
def files(models_folder, tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name in ("one", "two", "three"):
        (folder / f"{name}.gguf").symlink_to(weights(models_folder, "smol"))
    return folder


async def test_with_its_defaults_clients_only_change_their_address(fleet, plain_llama_cpp, files):
    box = await plain_llama_cpp("-m", files / "one.gguf")
    corral = await fleet.corral(f"{box.url}/v1", health=PATIENT, extra_routes=["/completion"])
    (backend,) = (await corral.status())["backends"]
    assert (backend["kind"], backend["models"][0]["slots"]) == ("llama.cpp", 4)
    (own,) = (await fleet.client(box.url).get("/v1/models")).json["data"]
    (listed,) = (await corral.get("/v1/models")).json["data"]
    assert listed["max_model_len"] == own["meta"]["n_ctx"]
    for name in (own["id"], listed["id"], None):
        assert (await corral.chat(path="/v1/chat/completions", model=name, limit=2)).answer.text
    completed = await corral.post("/completion", {"prompt": "1, 2, 3,", "n_predict": 2})
    assert completed.json["tokens_predicted"] == 2


@pytest.mark.parametrize("flags", [(), ("--no-cache-idle-slots",)])
async def test_saving_caches_is_never_worse_than_not(
    fleet, plain_llama_cpp, files, tmp_path, flags
):
    box = await plain_llama_cpp("-m", files / "one.gguf", "--slot-save-path", tmp_path, *flags)
    corral = await fleet.corral({"url": box.url, "rename": {"one": "smol"}}, health=PATIENT)
    talkers = [Talker("Ann"), Talker("Bartholomew of the long and winding road")]
    await take_turns(corral, talkers)
    assert await take_turns(corral, talkers) == [True, True]
    assert ("--no-cache-idle-slots" in str((await corral.status())["warnings"])) == (not flags)


async def test_a_missing_key_is_named_by_check_and_status(fleet, plain_llama_cpp, files):
    box = await plain_llama_cpp("-m", files / "one.gguf", "--api-key", "its-key")
    checked = await run_corral("check", box.url)
    assert (checked.returncode, "--api-key" in checked.stderr) == (1, True)
    for kind in ("auto", "openai"):
        status = await (await fleet.corral({"url": box.url, "kind": kind})).status()
        assert "--api-key" in status["backends"][0]["reason"]
    entry = {"url": box.url, "headers": {"Authorization": "Bearer its-key"}}
    assert (
        await (await fleet.corral(entry, health=PATIENT)).chat(model="one", limit=2)
    ).answer.text


@pytest.mark.parametrize("most", [1, 2])
async def test_a_router_shows_what_is_loaded_and_cuts_no_answer(
    fleet, plain_llama_cpp, files, most
):
    box = await plain_llama_cpp("--models-dir", files, "--models-max", str(most), "-c", "1024")
    corral = await fleet.corral(box.url, health=PATIENT, retries={"attempts": 1})
    assert await corral.model_names() == ["one:latest", "three:latest", "two:latest"]
    assert await corral.model_names("/api/ps") == []
    options = {"temperature": 0, "top_k": 3, "min_p": 0.1, "repeat_penalty": 1.1}
    async with corral.stream(STORY, model="one", limit=150, options=options) as response:
        beginning = await response.content.readline()
        assert await corral.model_names("/api/ps") == ["one:latest"]
        for model in ("two", "three"):
            assert (await corral.chat(model=model, limit=2)).answer.is_complete
        assert Answer(beginning + await response.read()).is_complete

    async def loaded_last():
        return await corral.model_names("/api/ps") == ["one:latest", "three:latest"][-most:]

    await eventually(loaded_last)
    assert await corral.metric("corral_failed_attempts_total") == 0


async def test_reranking_in_open_webuis_and_coheres_shapes(fleet, real, plain_llama_cpp, tmp_path):
    await asyncio.to_thread(write_reranker, file := tmp_path / "ms-marco.gguf")
    box = await plain_llama_cpp("-m", file, "--reranking")
    corral = await fleet.corral(real["a"].url, box.url, health=PATIENT)
    texts = ["Cats sleep all day.", "Paris is the capital of France.", "The stock market fell."]
    asked = {"model": "ms-marco", "query": "What is the capital of France?", "documents": texts}

    webui = (await corral.post("/v1/rerank", asked | {"top_n": 3})).json["results"]
    assert (len(webui), webui[0]["index"]) == (3, 1)
    assert webui[0]["relevance_score"] > webui[1]["relevance_score"]
    assert (await corral.post("/v2/rerank", asked | {"top_n": 1})).json["results"][0]["index"] == 1
    objects = {"documents": [{"text": each} for each in texts], "return_documents": True}
    cohere = (await corral.post("/rerank", asked | objects)).json["results"]
    assert cohere[0]["document"] == {"text": texts[1]}

    assert (await corral.get("/corral/usage")).json["usage"][0]["prompt_tokens"] > 90
    too_long = await corral.post("/v1/rerank", asked | {"documents": ["word " * 900]})
    assert (too_long.status, "too long" in too_long.answer.error) == (400, True)
    assert (
        "--reranking" in (await corral.post("/v1/rerank", asked | {"model": "smol"})).answer.error
    )
    assert (await corral.post("/api/embed", {"model": "ms-marco", "input": "x"})).status == 400


async def test_every_listed_name_works_in_both_libraries(fleet, real, llama_cpp):
    box = await llama_cpp()
    await fleet.client(real["b"].url).post("/api/copy", {"source": "smol", "destination": "me/own"})
    corral = await fleet.corral(
        real["b"].url,
        {"url": box.url, "rename": {"smol": "Org/Big"}},
        health=PATIENT,
        aliases={"calm": {"target": "smol", "options": {"top_k": 1}}, "vectors": "mini-embed"},
        pipelines={
            "chain": {"steps": [{"name": "a", "model": "smol", "options": {"num_predict": 1}}]}
        },
    )
    hello = [{"role": "user", "content": "Hi"}]
    async with (
        ollama.AsyncClient(corral.url) as native,
        openai.AsyncOpenAI(base_url=f"{corral.url}/v1", api_key="unused") as compatible,
    ):
        names = [each.model for each in (await native.list()).models]
        assert (len(names), {*names}) == (7, {each.id async for each in compatible.models.list()})
        for name in names:
            assert (await compatible.models.retrieve(name)).object == "model"
            if "embedding" in (await native.show(name)).capabilities:
                assert (await native.embed(name, "x")).embeddings[0]
                assert (await compatible.embeddings.create(model=name, input="x")).data
            else:
                assert (await native.chat(name, hello, options={"num_predict": 1})).done
                asked = {"model": name, "messages": hello, "max_tokens": 1}
                assert (await compatible.chat.completions.create(**asked)).choices
    await fleet.client(real["b"].url).request("DELETE", "/api/delete", {"model": "me/own"})
