"""Every route, as a stranger, a client and an admin."""

import asyncio
import re
import shutil

import pytest

from app.http import admin
from app.protocol.routes import ROUTES, Kind
from simulator.answers import GENERATING
from tests.support.waiting import eventually

CLIENTS = [
    {"name": "user", "key": "user-key", "models": ["m", "helper"], "max_concurrent": 2},
    {"name": "boss", "key": "boss-key", "admin": True},
]
STRANGER, USER, BOSS = {}, {"Authorization": "Bearer user-key"}, {"X-Api-Key": "boss-key"}
OPEN, ANY_CLIENT, ADMIN, NOBODY = [0, 0, 0], [401, 0, 0], [401, 403, 0], [401, 403, 403]
BY_KIND = {Kind.MANAGE: ADMIN, Kind.ACCOUNT: NOBODY, Kind.WEB: NOBODY}
OWN = {
    "/healthz": OPEN,
    "/readyz": OPEN,
    "/metrics": ANY_CLIENT,
    "/corral/status": ANY_CLIENT,
    "/corral/reload": ADMIN,
    "/corral/restart": ADMIN,
    "/corral/sync": ADMIN,
    "/corral/backends/{name}/pause": ADMIN,
    "/corral/backends/{name}/resume": ADMIN,
    "/corral/backends/{name}/wake": ADMIN,
    "/corral/pin": ADMIN,
    "/corral/usage": ANY_CLIENT,
    "/corral/requests": ANY_CLIENT,
    "/corral/timeline": ANY_CLIENT,
    "/corral/setups": ANY_CLIENT,
    "/corral/quotas": ANY_CLIENT,
    "/corral/keys": ADMIN,
    "/corral/keys/{name}": ADMIN,
    "/corral/backends/{name}/drain": ADMIN,
    "/corral/backends/{name}/undrain": ADMIN,
    "/corral/conversations": ANY_CLIENT,
    "/corral/conversations/prune": ANY_CLIENT,
    "/corral/conversations/{id}": ANY_CLIENT,
}


@pytest.fixture
async def backend(fleet):
    return await fleet.backend("m", "private", slots=9)


@pytest.fixture
async def corral(fleet, backend):
    return await fleet.corral(
        backend.entry(slots=9), clients=CLIENTS, aliases={"helper": "private"}
    )


async def verdicts(corral, method, path):
    body = {"model": "m", "source": "m", "destination": "m"} if method != "GET" else None
    replies = [await corral.request(method, path, body, who) for who in (STRANGER, USER, BOSS)]
    return [reply.status if reply.status in (401, 403) else 0 for reply in replies]


@pytest.mark.virtual
async def test_every_route_has_its_verdict(corral, monkeypatch):
    monkeypatch.setenv("CORRAL_IMAGE", "1")  # so that an admin's restart is refused
    for route in ROUTES:
        for method in route.methods:
            path, expected = route.path.replace("*", "m"), BY_KIND.get(route.kind, ANY_CLIENT)
            expected = OPEN if path in ("/", "/api/version") else expected
            encoded = re.sub(r"[a-z]", lambda letter: f"%{ord(letter[0]):x}", path)
            for spelling in (path, encoded):
                assert await verdicts(corral, method, spelling) == expected, (method, spelling)

    for path, methods in (await corral.get("/corral/openapi.json")).json["paths"].items():
        for method in methods:
            filled = re.sub(r"{\w+}", "a", path)
            assert await verdicts(corral, method.upper(), filled) == OWN[path], (method, path)
    for path in ("/corral/", "/corral/docs", "/corral/page.js"):
        assert (await corral.get(path)).status == 200


@pytest.mark.parametrize(
    "path",
    [
        "/api/delete/",
        "//api/delete",
        "/api/./delete",
        "/api/chat/../delete",
        "/v1/models/..%2F..%2Fapi%2Fdelete",
        "/healthz/../api/delete",
        "/API/DELETE",
        "/api/delete%00",
        "/corral//reload",
        "/corral/page.js/../reload",
    ],
)
async def test_an_odd_path_reaches_nothing(corral, backend, path):
    for method in ("DELETE", "POST"):
        assert (await corral.request(method, path, {"model": "m"}, USER)).status in (307, 404, 405)
    assert not backend.log


async def test_model_rights_hold_in_every_spelling(corral, backend):
    form = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--x--\r\n'
    for path, body in [
        *((path, b'{"model": "private"}') for path in (*GENERATING, "/api/embed")),
        ("/api/chat", b'{"model": "m", "MODEL": " Library/PRIVATE:latest:local"}'),
        ("/api/chat", b'{"model": "m", "mod\\u0065l": "private", "model": null}'),
        ("/api/chat", b'{"model": "private"} {"model": "m"}'),
        ("/api/show", b'{"model": "", "name": "private"}'),
        ("/v1/audio/transcriptions?model=private", form),
    ]:
        assert (await corral.post(path, body, USER)).status == 403, body
    assert (await corral.get("/v1/models/%70rivate", USER)).status == 403
    assert not backend.log
    assert (await corral.chat(model="helper", headers=USER)).answer.is_complete
    assert "user-key" not in str(backend.log[0].headers)


async def test_a_client_sees_only_its_own_models_and_requests(corral):
    await corral.chat(model="private", headers=BOSS)
    await corral.chat(headers=USER)
    assert await corral.model_names(headers=USER) == ["helper:latest", "m:latest"]
    assert await corral.model_names("/api/ps", USER) == ["m:latest"]
    assert b"private" not in (await corral.get("/corral/status", USER)).body
    assert [each["client"] for each in (await corral.status(BOSS))["recent"]] == ["user", "boss"]


async def test_a_client_is_held_to_its_concurrency(corral, backend):
    gate, running = backend.hold(), asyncio.ensure_future(corral.chats(2, headers=USER))
    await eventually(lambda: len(backend.log) == 2)
    refused = await corral.chat(path="/v1/messages", headers=USER)
    assert (refused.status, refused.json["error"]["type"]) == (429, "rate_limit_error")
    assert refused.headers["Retry-After"] == "1"
    gate.set()
    await running
    assert (await corral.chat(headers=USER)).status == 200


async def test_the_page_stays_as_it_was_when_its_files_are_replaced(fleet, monkeypatch, tmp_path):
    monkeypatch.setattr(admin, "_PAGE", shutil.copytree(admin._PAGE, tmp_path / "page"))
    corral, script = await fleet.corral(await fleet.backend()), admin._PAGE / "page.js"
    before = (await corral.get("/corral/page.js")).body
    script.write_text("of the next version")
    reply = await corral.get("/corral/page.js")
    assert (reply.body, reply.headers["content-type"]) == (before, "text/javascript; charset=utf-8")
    assert (await corral.get("/corral/missing.js")).status == 404
