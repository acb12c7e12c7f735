"""The headers in which Open WebUI says who is asking."""

import asyncio
import time

import jwt
import pytest

from tests.support.access import add_key
from tests.support.waiting import eventually

SECRET = "a secret that is long enough for HS256 and then for HS512, as well"
WEBUI = {"name": "webui", "key": "webui", "admin": True, "per_user": {"tokens_per_day": 5}}
KEY = {"X-Api-Key": "webui"}


def signed(secret=SECRET, algorithm="HS256", lasts=300, **claims):
    claims = {"sub": "id-1", "email": "ada@lab", "exp": int(time.time()) + lasts} | claims
    return {"X-OpenWebUI-User-Jwt": jwt.encode(claims, secret, algorithm)}


async def users(corral):
    return [row["user"] for row in (await corral.get("/corral/usage", KEY)).json["usage"]]


async def test_a_signed_name_has_its_limits_and_a_forged_one_is_refused(fleet):
    corral = await fleet.corral(
        await fleet.backend(), clients=[WEBUI | {"user_jwt_secret": SECRET}]
    )
    people = (signed(), signed(), signed(email=None), signed(email="\ud800"))
    assert [(await corral.chat(headers=KEY | each)).status for each in people] == [
        200,
        429,
        200,
        200,
    ]
    forged = (signed(SECRET[::-1]), signed(None, "none"), signed(algorithm="HS512"))
    for each in (*forged, signed(lasts=-100), {"X-OpenWebUI-User-Jwt": "x"}):
        refused = await corral.chat(path="/v1/messages", headers=KEY | each)
        assert (refused.status, refused.json["error"]["type"]) == (401, "authentication_error")
    assert await users(corral) == ["?", "ada@lab", "id-1"]
    assert (await corral.status(KEY))["warnings"] == []


async def test_people_keep_the_names_that_the_user_header_gave_them(fleet):
    client = WEBUI | {"user_jwt_secret": SECRET, "user_header": "X-OpenWebUI-User-Id"}
    corral = await fleet.corral(await fleet.backend(), clients=[client])
    await corral.chat(headers=KEY | signed() | {"X-OpenWebUI-User-Id": "someone else"})
    assert await users(corral) == ["id-1"]


@pytest.mark.parametrize(
    ("setting", "is_signed"),
    [({"user_header": "X-OpenWebUI-User-Email"}, True), ({"user_jwt_secret": SECRET}, False)],
)
async def test_limits_that_cannot_apply_get_one_warning(fleet, caplog, setting, is_signed):
    corral = await fleet.corral(await fleet.backend(), clients=[WEBUI | setting])
    await corral.chats(2, headers=KEY | (signed() if is_signed else {"X-OpenWebUI-User-Id": "1"}))
    (warning,) = (await corral.status(KEY))["warnings"]
    assert ("user_jwt_secret" in warning, caplog.text.count(warning)) == (True, 1)
    assert await users(corral) == [None]


async def test_a_stored_key_may_have_the_secret_and_never_shows_it(fleet):
    corral = await fleet.corral(await fleet.backend())
    key = await add_key(corral, user_jwt_secret=SECRET, per_user={"tokens_per_day": 5})
    assert [(await corral.chat(headers=key | signed())).status for _ in range(2)] == [200, 429]
    assert SECRET.encode() not in (await corral.get("/corral/keys")).body


async def test_none_of_its_headers_reaches_a_backend(fleet):
    corral = await fleet.corral(a := await fleet.backend())
    names = ("User-Id", "User-Name", "User-Email", "User-Role", "User-Jwt", "Chat-Id")
    await corral.chat(headers={f"X-OpenWebUI-{name}": "ada" for name in names})
    assert "ada" not in a.log[0].headers.values()


async def test_a_warning_about_a_client_is_for_it_and_for_admins(fleet):
    clients = [WEBUI | {"user_jwt_secret": SECRET, "admin": False}]
    clients += [{"name": "other", "key": "other"}, {"name": "boss", "key": "boss", "admin": True}]
    corral = await fleet.corral(await fleet.backend(), clients=clients)
    await corral.chat(headers=KEY | {"X-OpenWebUI-User-Id": "1"})
    seen = [await corral.status({"X-Api-Key": key}) for key in ("webui", "boss", "other")]
    assert [len(each["warnings"]) for each in seen] == [1, 1, 0]
    assert "webui" not in str(seen[2])


@pytest.mark.virtual
async def test_a_request_that_the_clients_limit_refuses_costs_its_user_nothing(fleet):
    a, limits = await fleet.backend(), {"max_concurrent": 1, "per_user": {"requests_per_minute": 2}}
    corral = await fleet.corral(a, clients=[WEBUI | limits | {"user_header": "X-User"}])
    ada, bob = (KEY | {"X-User": name} for name in ("ada", "bob"))
    gate, running = a.hold(), asyncio.ensure_future(corral.chat(headers=bob))
    await eventually(lambda: a.log)
    assert [(await corral.chat(headers=ada)).status for _ in range(2)] == [429, 429]
    gate.set()
    await running
    assert [(await corral.chat(headers=ada)).status for _ in range(3)] == [200, 200, 429]
