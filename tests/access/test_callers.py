import pytest

from app.access.limits import Meter, Subject
from app.protocol.errors import ApiError
from app.scheduling.demand import Priority
from app.settings import Settings
from app.settings.fields import hash_key
from app.settings.schema import Limits
from tests.support.access import identified

CLIENTS = [
    {"name": "keyed", "key_sha256": hash_key("secret"), "priority": "low"},
    {"name": "campus", "networks": ["10.0.0.0/8"]},
    {"name": "office", "networks": ["10.1.0.0/16"], "admin": True},
]


def caller(peer, headers=None, **settings):
    return identified(peer, {"host": "localhost"} | (headers or {}), Settings(**settings))


@pytest.mark.parametrize(
    ("peer", "headers", "name"),
    [
        ("10.1.0.1", {"authorization": "bearer secret"}, "keyed"),
        ("10.1.0.1", {"authorization": "Bearer placeholder", "x-api-key": "secret"}, "keyed"),
        ("10.1.0.1", {"authorization": "Bearer placeholder"}, "office"),
        ("::ffff:10.2.0.1", {}, "campus"),
        ("127.0.0.1", {"x-api-key": hash_key("secret")}, None),
        ("127.0.0.1", {"x-forwarded-for": "10.1.0.1"}, None),
        ("172.16.0.1", {"x-forwarded-for": "10.1.0.1, 10.2.0.1, 172.16.0.2"}, "campus"),
        ("172.16.0.1", {"x-forwarded-for": "10.1.0.1, junk"}, None),
    ],
)
def test_a_key_decides_and_otherwise_the_narrowest_network(peer, headers, name):
    assert caller(peer, headers, clients=CLIENTS, trusted_proxies=["172.16.0.0/24"]).name == name


@pytest.mark.parametrize(
    ("peer", "headers", "settings", "is_admin"),
    [
        ("127.0.0.1", {}, {}, True),
        ("10.1.0.1", {}, {}, False),
        ("127.0.0.1", {}, {"clients": CLIENTS}, False),
        ("127.0.0.1", {}, {"admin_networks": []}, False),
        ("10.9.0.1", {}, {"clients": CLIENTS, "admin_networks": ["10.9.0.1"]}, True),
        ("10.1.0.1", {}, {"clients": CLIENTS}, True),
        ("10.1.0.1", {"x-api-key": "secret"}, {"clients": CLIENTS}, False),
        ("10.1.0.1", {"host": "rebound.example"}, {"clients": CLIENTS}, False),
        ("127.0.0.1", {"origin": "https://foreign.example"}, {"allowed_origins": ["*"]}, False),
        ("127.0.0.1", {"x-real-ip": "8.8.8.8"}, {}, False),
        ("127.0.0.1", {"x-forwarded-for": "127.0.0.1"}, {}, False),
        ("127.0.0.1", {"x-forwarded-for": "8.8.8.8"}, {"trusted_proxies": ["127.0.0.1"]}, False),
        ("127.0.0.1", {"x-forwarded-for": "::1"}, {"trusted_proxies": ["127.0.0.1"]}, True),
    ],
)
def test_who_is_admin(peer, headers, settings, is_admin):
    assert caller(peer, headers, **settings).is_admin == is_admin


def test_a_clients_priority_is_its_default_and_its_ceiling():
    keyed = caller("::1", {"x-api-key": "secret"}, clients=CLIENTS)
    assert {keyed.priority(None), keyed.priority(Priority.HIGH)} == {Priority.LOW}
    assert caller("10.2.0.1", clients=CLIENTS).priority(Priority.LOW) is Priority.LOW
    assert caller("::1").priority(Priority.HIGH) is Priority.HIGH


def test_the_rate_is_counted_over_the_last_minute():
    meter, client = Meter(), Subject("x", "", Limits(requests_per_minute=2))
    meter.admit(client, 0)
    meter.admit(client, 30)
    with pytest.raises(ApiError) as refusal:
        meter.admit(client, 45)
    assert (refusal.value.status, refusal.value.headers) == (429, {"retry-after": "15"})
    meter.admit(client, 60)
