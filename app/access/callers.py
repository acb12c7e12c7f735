"""Works out who sent a request, by its key or else its network."""

from base64 import b64decode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hmac import compare_digest
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

from app.access.browsers import is_allowed_host, is_trusted_origin
from app.access.keys import PREFIX, Admittance, Keyring
from app.protocol.errors import ApiError
from app.protocol.names import matches
from app.scheduling.demand import Priority
from app.settings import Settings
from app.settings.fields import hash_key
from app.settings.schema import ClientSettings

_LONGEST_DUMMY = 40
_FORWARDING_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


@dataclass(slots=True)
class Caller:
    address: str
    client: ClientSettings | None
    has_key: bool
    _peer: str
    _headers: Mapping[str, str]
    _settings: Settings
    _keyring: Keyring
    _admittance: Admittance

    @property
    def name(self) -> str | None:
        return self.client.name if self.client else None

    @property
    def sender(self) -> str:
        return self.name or self.address

    @property
    def needs_key(self) -> bool:
        """Callers must be known clients."""
        return self._admittance is not Admittance.ANYONE

    @property
    def is_admin(self) -> bool:
        return not self._why_not_admin()

    @property
    def is_unauthenticated(self) -> bool:
        return self.client is None and self.needs_key and not self.is_admin

    def require_keys_read(self) -> None:
        if self._admittance is Admittance.UNKNOWN:
            problem = "Corral cannot read its stored keys, so it cannot tell who may use it"
            raise ApiError(503, f"{problem}; its log says why")

    def require_known(self) -> None:
        """For what costs nothing, which an admin needs too: `ollama rm` begins with a show."""
        if self.is_unauthenticated:
            raise self._unknown()

    def require_client(self) -> None:
        if self.client is None and self.needs_key:
            raise self._unknown()

    def require_still_known(self, settings: Settings) -> None:
        """For a request that has waited: its key may have been revoked, or have expired."""
        now = identify(self._peer, self._headers, settings, self._keyring)
        is_key_good = self.has_key and now.has_key  # though its client may have been renamed
        if now.needs_key and now.name != self.name and not is_key_good:
            raise now._unknown()

    def require_admin(self) -> None:
        self.require_known()
        if why_not := self._why_not_admin():
            raise ApiError(403, f"this needs an admin, and {why_not}")

    def owns(self, backend: str) -> bool:
        is_listed = self.client is not None and backend in self.client.owns
        return is_listed and (self.has_key or not self._why_address_proves_nothing())

    def require_owner(self, backend: str) -> None:
        self.require_known()
        if not self.owns(backend) and (why_not := self._why_not_admin()):
            is_listed = self.client is not None and backend in self.client.owns
            why_not = self._why_address_proves_nothing() if is_listed else why_not
            raise ApiError(403, f"this needs that backend's owner or an admin, and {why_not}")

    def may_use(self, model: str) -> bool:
        return self.client is None or matches(model, self.client.models)

    def require_model(self, model: str) -> None:
        if not self.may_use(model):
            raise ApiError(403, f"client {self.name} may not use the model '{model}'")

    def priority(self, asked: Priority | None) -> Priority:
        if self.client is None:
            return Priority.NORMAL if asked is None else asked
        ceiling = Priority[self.client.priority.upper()]
        return ceiling if asked is None else max(asked, ceiling)

    def _unknown(self) -> ApiError:
        self.require_keys_read()
        if any(_offered_keys(self._headers)):
            if self._keyring.problems:
                return ApiError(401, "this Corral cannot read its stored keys; its log says why")
            return ApiError(401, "this Corral does not know that API key, or it has expired")
        return ApiError(401, "this Corral needs an API key, sent as a Bearer token or in x-api-key")

    def _why_not_admin(self) -> str:
        settings, headers = self._settings, self._headers
        if self.client is None and self.needs_key and _offers_real_key(headers):
            return "its key is not known"
        is_admin_client = self.client is not None and self.client.admin
        if self.has_key:
            return "" if is_admin_client else f"client {self.name} is not one"
        if settings.admin_networks is None:
            address = _parse(self.address)
            is_local = not settings.clients and address is not None and address.is_loopback
        else:
            is_local = _within(self.address, settings.admin_networks)
        if not is_local and not is_admin_client:
            return f"{self.address} is not in admin_networks; use an admin's key"
        return self._why_address_proves_nothing()

    def _why_address_proves_nothing(self) -> str:
        """An address vouches for whatever runs there: a browser, or a proxy and all behind it."""
        settings, headers = self._settings, self._headers
        host, origin = headers.get("host", ""), headers.get("origin")
        if not is_allowed_host(host, settings):
            return "without a key the Host must be in allowed_hosts"
        if origin and not is_trusted_origin(origin, host, settings):
            return "without a key the Origin must be named in allowed_origins"
        is_forwarded = any(name in headers for name in _FORWARDING_HEADERS)
        if is_forwarded and not (
            _within(self._peer, settings.trusted_proxies) and "x-forwarded-for" in headers
        ):
            return "without a key it may only come through trusted_proxies, with X-Forwarded-For"
        return ""


def identify(peer: str, headers: Mapping[str, str], settings: Settings, keyring: Keyring) -> Caller:
    address = peer
    if settings.trusted_proxies and "x-forwarded-for" in headers:
        # Each proxy appends its own peer. Whatever is left of the first stranger is hearsay.
        hops = headers["x-forwarded-for"].split(",")
        while hops and _within(address, settings.trusted_proxies):
            address = str(_parse(hops.pop().strip()[:64]) or "unknown")
    admittance = keyring.admittance(settings)
    is_open = admittance is Admittance.ANYONE
    client = None if is_open else _by_key(headers, settings.clients, keyring)
    has_key = client is not None
    # A key that was revoked must not fall back on its network's rights.
    if settings.clients and not has_key and not _offers_real_key(headers):
        client = _by_network(address, settings.clients)
    return Caller(address, client, has_key, peer, headers, settings, keyring, admittance)


def _offers_real_key(headers: Mapping[str, str]) -> bool:
    return any(
        key.strip().startswith(PREFIX) and len(key) > _LONGEST_DUMMY
        for key in _offered_keys(headers)
    )


def _offered_keys(headers: Mapping[str, str]) -> tuple[str, str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    key = token if scheme.lower() == "bearer" else ""
    if scheme.lower() == "basic":
        with suppress(ValueError):
            key = b64decode(token).decode().partition(":")[2]
    return key, headers.get("x-api-key", "")


def _by_key(
    headers: Mapping[str, str], clients: Iterable[ClientSettings], keyring: Keyring
) -> ClientSettings | None:
    for offered in (hash_key(key.strip()) for key in _offered_keys(headers) if key):
        known = [each for each in clients if compare_digest(each.key_hash or "", offered)]
        if known:
            return known[0]
        if stored := keyring.find(offered):
            return stored
    return None


def _by_network(address: str, clients: Iterable[ClientSettings]) -> ClientSettings | None:
    covering = {
        network.prefixlen: client
        for client in clients
        for network in client.networks
        if _within(address, [network])
    }
    return covering[max(covering)] if covering else None


def _within(address: str, networks: Iterable[IPv4Network | IPv6Network]) -> bool:
    parsed = _parse(address)
    return parsed is not None and any(parsed in network for network in networks)


@lru_cache(maxsize=1024)
def _parse(address: str) -> IPv4Address | IPv6Address | None:
    try:
        parsed = ip_address(address)
    except ValueError:
        return None
    return getattr(parsed, "ipv4_mapped", None) or parsed
