"""Keys that are added and revoked while Corral runs."""

import json
import time

import pytest

from tests.support.processes import run_corral

LOCAL = {"name": "local", "networks": ["127.0.0.1"], "admin": True}


async def add(corral, name="ada", **fields):
    reply = await corral.post("/corral/keys", {"name": name, **fields})
    return {"Authorization": f"Bearer {reply.json['key']}"}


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
    revoked, expiring = await add(corral), await add(corral, "bob", expires="1h")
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
        ({"name": "b", "expires": "soon"}, 400, "expires"),
        ({"name": "b", "token_per_day": 5}, 400, "tokens_per_day"),
        ({"name": "b", "networks": ["0.0.0.0/0"]}, 400, "settings file"),
        ({"name": "b", "per_user": {"tokens_per_day": 5}}, 400, "user_header"),
    ],
)
async def test_a_bad_key_is_refused_with_the_cause(fleet, fields, status, cause):
    corral = await fleet.corral(await fleet.backend(), clients=[LOCAL])
    await add(corral)
    reply = await corral.post("/corral/keys", fields)
    assert (reply.status, cause in reply.json["error"]) == (status, True), reply.json
    assert len((await corral.get("/corral/keys")).json["keys"]) == 1


async def test_keys_outlast_a_restart_and_a_lost_file_opens_nothing(fleet, tmp_path):
    a = await fleet.backend()
    key = await add(await fleet.corral(a, state={"path": "state.db"}), models="m")
    restarted = await fleet.corral(a, state={"path": "state.db"})
    assert (await restarted.chat(headers=key)).status == 200
    assert (await restarted.chat(model="other", headers=key)).status == 403
    (tmp_path / "damaged.db").write_bytes(b"not a database" * 99)
    (tmp_path / "state.db-has-keys").rename("damaged.db-has-keys")
    damaged = await fleet.corral(a, state={"path": "damaged.db"})
    assert [(await damaged.chat(headers=each)).status for each in (key, {})] == [401, 401]


async def test_every_replica_has_a_change_by_the_time_that_it_returns(fleet, replicas):
    one, other = await replicas(2, (await fleet.backend()).entry())
    key = await add(one)
    assert [(await other.chat(headers=each)).status for each in (key, {})] == [200, 401]
    await other.request("DELETE", "/corral/keys/ada")
    assert (await one.chat(headers=key)).status == 401
