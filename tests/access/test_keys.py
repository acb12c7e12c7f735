"""Keys that are added and revoked while Corral runs."""

import asyncio
import json
import shutil
import time

import pytest

from app.settings import Settings
from tests.support.access import add_key
from tests.support.processes import run_corral
from tests.support.waiting import eventually

LOCAL = {"name": "local", "networks": ["127.0.0.1"], "admin": True}


async def test_the_commands_add_list_and_revoke_and_leave_the_admin_in(fleet, tmp_path):
    corral = await fleet.corral(await fleet.backend())

    async def keys(*arguments):
        done = await run_corral("keys", *arguments, CORRAL_URL=corral.url)
        assert done.returncode == 0, done.stderr
        return done

    added = await keys("add", "a/da", "--expires", "90d", "--tokens-per-day", "5000")
    key = {"X-Api-Key": (secret := added.stdout.strip())}
    assert "Callers now need a key" in added.stderr
    assert [(await corral.chat(headers=each)).status for each in (key, {})] == [200, 401]
    (listed,) = json.loads((await keys("list", "--json")).stdout)["keys"]
    assert (listed["name"], listed["tokens_per_day"]) == ("a/da", 5000)
    assert listed["last_used"] < listed["expires"]
    assert "tokens_per_day 5,000" in (await keys("list")).stdout
    stored = b"".join(each.read_bytes() for each in tmp_path.rglob("state.db*"))
    assert b"a/da" in stored
    assert secret.encode() not in stored

    await keys("revoke", "a/da")
    assert [(await corral.chat(headers=each)).status for each in (key, {})] == [401, 401]


async def test_a_revoked_or_expired_key_gets_401_even_from_a_listed_network(fleet, monkeypatch):
    corral = await fleet.corral(await fleet.backend(), clients=[LOCAL])
    revoked, expiring = await add_key(corral), await add_key(corral, "bob", expires="1h")
    dummy = {"Authorization": "Bearer ollama"}

    async def statuses():
        return [(await corral.chat(headers=each)).status for each in (revoked, expiring, dummy)]

    assert await statuses() == [200, 200, 200]
    await corral.request("DELETE", "/corral/keys/ada")
    later = time.time() + 3601
    monkeypatch.setattr("app.access.keys.time.time", lambda: later)
    assert await statuses() == [401, 401, 200]
    assert (await corral.get("/corral/keys", revoked)).status == 401


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"name": "ada"}, 409, "already"),
        ({"name": "local"}, 409, "the settings have"),
        ({"name": "a\nb"}, 400, "one line"),
        ({"name": "anonymous"}, 400, "callers with no key"),
        ({"name": "."}, 400, "URL"),
        ({"name": ".."}, 400, "URL"),
        ({"name": "b", "expires": "soon"}, 400, "expires"),
        ({"name": "b", "token_per_day": 5}, 400, "tokens_per_day"),
        ({"name": "b", "networks": ["0.0.0.0/0"]}, 400, "settings file"),
        ({"name": "b", "per_user": {"tokens_per_day": 5}}, 400, "user_header"),
    ],
)
async def test_a_bad_key_is_refused_with_the_cause(fleet, fields, status, cause):
    corral = await fleet.corral(await fleet.backend(), clients=[LOCAL])
    await add_key(corral)
    reply = await corral.post("/corral/keys", fields)
    assert (reply.status, cause in reply.json["error"]) == (status, True), reply.json
    assert len((await corral.get("/corral/keys")).json["keys"]) == 1


async def test_keys_outlast_a_restart_and_a_lost_file_opens_nothing(fleet, tmp_path):
    a = await fleet.backend()
    key = await add_key(await fleet.corral(a, state={"path": "state.db"}), models="m")
    restarted = await fleet.corral(a, state={"path": "state.db"})
    assert (await restarted.chat(headers=key)).status == 200
    assert (await restarted.chat(model="other", headers=key)).status == 403
    (tmp_path / "damaged.db").write_bytes(b"not a database" * 99)
    (tmp_path / "state.db-has-keys").rename("damaged.db-has-keys")
    damaged = await fleet.corral(a, state={"path": "damaged.db"})
    assert [(await damaged.chat(headers=each)).status for each in (key, {})] == [401, 401]


async def test_every_replica_has_a_change_by_the_time_that_it_returns(fleet, replicas):
    one, other = await replicas(2, (await fleet.backend()).entry())
    key = await add_key(one)
    assert [(await other.chat(headers=each)).status for each in (key, {})] == [200, 401]
    await other.request("DELETE", "/corral/keys/ada")
    assert (await one.chat(headers=key)).status == 401


async def test_a_change_is_in_the_main_file_once_it_is_confirmed(fleet):
    a = await fleet.backend()
    corral = await fleet.corral(a, state={"path": "state.db"})
    ada, bob = await add_key(corral), await add_key(corral, "bob")

    async def statuses_from_a_copy(name):
        copy = await fleet.corral(a, state={"path": shutil.copy("state.db", name)})
        return [(await copy.chat(headers=each)).status for each in (ada, bob, {})]

    assert await statuses_from_a_copy("added.db") == [200, 200, 401]
    await corral.request("DELETE", "/corral/keys/ada")
    await corral.request("PATCH", "/corral/keys/bob", {"models": "other"})
    assert await statuses_from_a_copy("changed.db") == [401, 403, 401]


async def test_set_changes_only_what_it_names_and_keeps_the_key(fleet):
    corral = await fleet.corral(await fleet.backend())
    limits = {"tokens_per_day": 5, "max_concurrent": 2}
    key = await add_key(corral, expires="1d", user_header="X-User", per_user=limits, **limits)
    assert [(await corral.chat(headers=key)).status for _ in range(2)] == [200, 429]

    async def change(name, *flags):
        return await run_corral("keys", "set", name, *flags, CORRAL_URL=corral.url)

    flags = ("--tokens-per-day", "none", "--expires", "never", "--user-tokens-per-day", "900")
    assert (await change("ada", *flags)).returncode == 0
    assert (await corral.chat(headers=key)).status == 200
    (listed,) = (await corral.get("/corral/keys")).json["keys"]
    assert (listed["tokens_per_day"], listed["max_concurrent"], listed["expires"]) == (
        None,
        2,
        None,
    )
    assert listed["per_user"] == limits | {"tokens_per_day": 900, "requests_per_minute": None}
    assert (await corral.request("PATCH", "/corral/keys/ada", {})).json == listed
    assert "no stored key" in (await change("bob", "--admin")).stderr
    assert "max_concurrent: should be" in (await change("ada", "--max-concurrent", "0")).stderr
    assert (await corral.request("PATCH", "/corral/keys/ada", {"admin": True}, key)).status == 403


@pytest.mark.parametrize("how", ["revoked", "expired", "taken out of the settings"])
@pytest.mark.virtual
async def test_a_key_that_stops_working_starts_none_of_its_queued_requests(fleet, how):
    a, clients = await fleet.backend(), [LOCAL, {"name": "bot", "key": "corral-" + "x" * 43}]
    entries = {"listen": "127.0.0.1:0", "backends": [a.entry(slots=1)]}
    corral = await fleet.corral(load=lambda: Settings(**entries, clients=clients))
    key = await add_key(corral, expires="10s")
    key = {"X-Api-Key": clients[1]["key"]} if "settings" in how else key
    gate, chats = a.hold(), asyncio.ensure_future(corral.chats(40, headers=key))
    await eventually(lambda: corral.core.scheduler.queued == 39)
    if how == "expired":
        await asyncio.sleep(10)
    else:
        await corral.request("DELETE", "/corral/keys/ada")
        clients.pop()
        await corral.post("/corral/reload")
        await eventually(lambda: not corral.core.scheduler.queued)
    gate.set()
    assert sorted(each.status for each in await chats) == [200] + [401] * 39
    assert a.served == 1


async def test_a_client_named_anonymous_has_its_quota(fleet):
    clients = [{"name": "anonymous", "key": "k", "tokens_per_day": 5}]
    corral = await fleet.corral(await fleet.backend(), clients=clients)
    assert [(await corral.chat(headers={"X-Api-Key": "k"})).status for _ in range(2)] == [200, 429]


@pytest.mark.virtual
async def test_a_client_that_is_renamed_keeps_its_queued_requests(fleet):
    a, bot = await fleet.backend(), {"name": "bot", "key": "k"}
    entries = {"listen": "127.0.0.1:0", "backends": [a.entry(slots=1)]}
    corral = await fleet.corral(load=lambda: Settings(**entries, clients=[LOCAL, bot]))
    gate, chats = a.hold(), asyncio.ensure_future(corral.chats(3, headers={"X-Api-Key": "k"}))
    await eventually(lambda: corral.core.scheduler.queued == 2)
    bot["name"] = "robot"
    await corral.post("/corral/reload")
    gate.set()
    assert [each.status for each in await chats] == [200] * 3


@pytest.mark.virtual
async def test_retry_after_holds_when_a_rate_has_been_lowered(fleet):
    corral = await fleet.corral(await fleet.backend())
    key = await add_key(corral, requests_per_minute=9)
    for _ in range(3):
        await corral.chat(headers=key)
        await asyncio.sleep(10)
    await corral.request("PATCH", "/corral/keys/ada", {"requests_per_minute": 1})
    await asyncio.sleep(int((await corral.chat(headers=key)).headers["Retry-After"]))
    assert (await corral.chat(headers=key)).status == 200


@pytest.mark.virtual
@pytest.mark.parametrize(("name", "warning"), [("ada", "stored key"), ("anonymous", "rename it")])
async def test_a_reload_warns_of_a_clients_name_that_is_taken(fleet, name, warning):
    values = {"listen": "127.0.0.1:0", "backends": [], "clients": [LOCAL]}
    corral = await fleet.corral(load=lambda: Settings.model_validate(values))
    await add_key(corral, "ada")
    assert (await corral.post("/corral/reload")).json["warnings"] == []
    values["clients"] = [LOCAL, {"name": name, "key": "another"}]
    (said,) = (await corral.post("/corral/reload")).json["warnings"]
    assert warning in said
