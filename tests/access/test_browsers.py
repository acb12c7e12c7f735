import socket

import pytest

from app.access.browsers import is_allowed_host, is_allowed_origin
from app.settings import Settings

SETTINGS = Settings(allowed_hosts=["*.lab.example"], allowed_origins=["https://*.app.example"])


@pytest.mark.parametrize(
    "host", ["localhost:1", "A.local", "x.internal", "[::1]:5", "10.1.2.3", "ai.lab.example:80"]
)
def test_allowed_hosts(host):
    assert is_allowed_host(host, SETTINGS)
    assert is_allowed_host(socket.gethostname(), SETTINGS)


@pytest.mark.parametrize(
    "host", ["ollama.example", "gpu1:11434", "100.64.0.1", "localhost.example"]
)
def test_refused_hosts(host):
    assert not is_allowed_host(host, SETTINGS)


@pytest.mark.parametrize(
    ("origin", "is_allowed"),
    [
        ("http://localhost:3000", True),
        ("vscode-webview://abc", True),
        ("http://own:11435", True),
        ("https://chat.app.example", True),
        ("https://chat.app.example:8443", False),
        ("http://localhost.example", False),
        ("http://192.168.1.5", False),
        ("chrome-extension://abc", False),
        ("null", False),
    ],
)
def test_origins(origin, is_allowed):
    assert is_allowed_origin(origin, "own:11435", SETTINGS) == is_allowed


async def test_both_checks_apply_to_every_request_and_say_what_to_set(fleet):
    corral = await fleet.corral(await fleet.backend(), clients=[{"name": "x", "key": "k"}])
    for path in ("/", "/corral/status"):
        assert "allowed_hosts" in (await corral.get(path, {"Host": "a.example"})).json["error"]
        assert "allowed_origins" in (await corral.get(path, {"Origin": "null"})).json["error"]
    asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Headers": "x-api-key"}
    preflight = await corral.request("OPTIONS", "/api/chat", headers=asking)
    assert preflight.status == 204
    assert preflight.headers["Access-Control-Allow-Origin"] == "http://localhost:3000"
    assert preflight.headers["Access-Control-Allow-Headers"] == "x-api-key"
