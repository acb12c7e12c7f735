import time

import pytest
from aiohttp import web

from simulator.answers import GENERATING
from tests.support.access import add_key
from tests.support.fleet import line
from tests.support.waiting import eventually

KEY = {"X-Api-Key": "lab"}
LOCAL = {"name": "local", "networks": ["127.0.0.1"], "admin": True}


def clients(**limits):
    return [{"name": "lab", "key": "lab", "user_header": "X-User", **limits}, LOCAL]


async def test_past_the_quota_is_429_in_every_dialect_until_midnight(fleet, monkeypatch):
    corral = await fleet.corral(await fleet.backend(), clients=clients(tokens_per_day=5))
    noon = time.time() // 86400 * 86400 + 43200
    monkeypatch.setattr("time.time", lambda: noon)
    assert (await corral.chat(headers=KEY)).answer.is_complete, "one that is under way may finish"
    for path in GENERATING:
        refused = await corral.chat(path=path, headers=KEY)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "43201")
        assert "00:00 UTC" in refused.answer.error
        assert isinstance(refused.json["error"], str) == path.startswith("/api/")
    assert (await corral.post("/api/show", {"model": "m"}, KEY)).status == 200
    assert (await corral.chat()).status == 200
    monkeypatch.setattr("time.time", lambda: noon + 43200)
    assert (await corral.chat(headers=KEY)).status == 200


async def test_each_user_has_a_quota_of_their_own(fleet):
    corral = await fleet.corral(
        await fleet.backend(), clients=clients(per_user={"tokens_per_day": 5})
    )
    replies = [await corral.chat(headers=KEY | {"X-User": name}) for name in ("ada", "ada", "bob")]
    assert [reply.status for reply in replies] == [200, 429, 200]


async def test_a_queued_flood_stops_near_the_quota(fleet):
    a = await fleet.backend(tokens_per_second=1000)
    corral = await fleet.corral(a.entry(slots=1), clients=clients(tokens_per_day=100))
    statuses = [reply.status for reply in await corral.chats(200, headers=KEY)]
    (quota,) = (await corral.get("/corral/quotas", KEY)).json["quotas"]
    each = quota["tokens"] / statuses.count(200)
    assert (set(statuses), 100 <= quota["tokens"] < 100 + 2 * each) == ({200, 429}, True)


async def test_a_pipeline_spends_the_quota_and_cannot_run_far_past_it(fleet):
    a = await fleet.backend(tokens_per_second=1000)
    step = {"name": "each", "model": "m", "for_each": "range(60)", "prompt": "{{ input }}"}
    corral = await fleet.corral(
        a.entry(slots=1), clients=clients(tokens_per_day=40), pipelines={"many": {"steps": [step]}}
    )
    refused = await corral.chat(model="many", headers=KEY)
    assert (refused.status, refused.headers["X-Corral-Error"]) == (429, "quota_spent")
    assert a.served < 6


@pytest.mark.parametrize("age", ["400d", "0"])
async def test_what_was_spent_outlasts_a_restart(fleet, age):
    a, settings = await fleet.backend(), {"clients": clients(tokens_per_day=5)}
    first = await fleet.corral(a, state={"usage_max_age": age}, **settings)
    await first.chat(headers=KEY)
    await first.get("/corral/usage")
    second = await fleet.corral(a, state={"usage_max_age": age}, **settings)
    assert (await second.chat(headers=KEY)).status == 429


async def test_replicas_share_a_quota_and_usage(fleet, replicas):
    one, other = await replicas(
        2, (await fleet.backend()).entry(), clients=clients(tokens_per_day=5)
    )
    await one.chat(headers=KEY)

    async def has_heard():
        return (await other.get("/corral/quotas")).json["quotas"][0]["tokens"]

    await eventually(has_heard)
    assert (await other.chat(headers=KEY)).status == 429
    assert (await other.get("/corral/usage")).json["usage"][0]["requests"] == 1


@pytest.mark.virtual
@pytest.mark.parametrize("model", ["m", "pipeline"])
async def test_a_reply_counts_when_its_backend_ends_though_nobody_has_read_it(fleet, model):
    a, pipelines = await fleet.backend(), {"pipeline": {"steps": [{"name": "s", "model": "m"}]}}
    client = {"name": "lab", "networks": ["127.0.0.1"], "tokens_per_day": 100}
    corral = await fleet.corral(a.entry(slots=1), clients=[client], pipelines=pipelines)

    async def answer_at_length(_):
        return web.Response(
            body=line("x" * 2**23, True, prompt_eval_count=1, eval_count=1279),
            content_type="application/json",
        )

    a.answer_with(answer_at_length)
    connections = [await corral.start_raw(model=model, stream=False) for _ in range(12)]
    statuses = [int((await reader.readline()).split()[1]) for reader, _ in connections]
    assert sorted(statuses) == [200] + [429] * 11
    for _, writer in connections:
        writer.close()


@pytest.mark.virtual
@pytest.mark.parametrize("how", ["changed", "made again"])
async def test_a_keys_new_quota_knows_at_once_what_was_spent_today(fleet, how):
    corral = await fleet.corral(await fleet.backend())
    key = await add_key(corral)
    await corral.chat(headers=key)
    await corral.get("/corral/usage")
    if how == "changed":
        await corral.request("PATCH", "/corral/keys/ada", {"tokens_per_day": 5})
    else:
        await corral.request("DELETE", "/corral/keys/ada")
        key = await add_key(corral, tokens_per_day=5)
    (quota,) = (await corral.get("/corral/quotas")).json["quotas"]
    assert (quota["tokens"] > 5, (await corral.chat(headers=key)).status) == (True, 429)
