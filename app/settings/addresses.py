"""Addresses, spelled as `OLLAMA_HOST` is."""

import re
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv6Address, ip_address
from urllib.parse import quote, unquote_to_bytes

from yarl import URL

OLLAMA_PORT = 11434
CORRAL_PORT = 11435

_SCHEME_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?|[0-9a-f.]*:[0-9a-f:.]+")


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    scheme: str = "http"
    path: str = ""
    authorization: str = field(default="", repr=False)
    tls_name: str | None = None
    """The name on its certificate, if `host` is one of that name's addresses."""

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @cached_property
    def url(self) -> str:
        """Without credentials, so that it is safe to show."""
        return f"{self.scheme}://{self.authority}{self.path}"

    @property
    def is_tls(self) -> bool:
        return self.scheme == "https"

    @cached_property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.host).is_loopback
        return self.host == "localhost"


def parse_address(value: object, default_port: int = OLLAMA_PORT) -> Address:
    """Errors never quote the value, which may hold a password."""
    if isinstance(value, Address):
        return value
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected an address, such as gpu-1 or http://gpu-1:11434")
    scheme, has_scheme, rest = value.strip().partition("://")
    scheme, rest = (scheme.lower(), rest) if has_scheme else ("http", scheme)
    if scheme not in _SCHEME_PORTS:
        raise ValueError("an address must start with http:// or https://, or with its host")

    if not has_scheme and rest.lower().endswith((".yaml", ".yml")):
        raise ValueError("this looks like a settings file; name it with --config")
    # Not left to yarl, which refuses a password that has / or # in it, and rewrites paths.
    credentials, _, rest = rest.rpartition("@")
    authority, _, path = rest.partition("/")
    if "?" in rest or "#" in rest:
        raise ValueError("an address cannot have a query or a fragment")
    host, port = _split_authority(authority.lower())
    if port is None:
        port = _SCHEME_PORTS[scheme] if has_scheme else default_port
    if credentials and ":" not in credentials:
        credentials += ":"
    return Address(
        host=host,
        port=port,
        scheme=scheme,
        path=quote(f"/{path}".rstrip("/"), safe="/%:"),
        authorization=credentials and "Basic " + b64encode(unquote_to_bytes(credentials)).decode(),
    )


def parse_listen(value: object) -> Address:
    text = f":{value}" if str(value).strip().isdigit() else value
    address = parse_address(text, CORRAL_PORT)
    if address.authorization:
        raise ValueError("a password here protects nothing; remove it, and give clients keys")
    return address


def _split_authority(authority: str) -> tuple[str, int | None]:
    with suppress(ValueError):
        return str(IPv6Address(authority)), None  # Ollama allows one without brackets
    with suppress(ValueError):
        url = URL(f"//127.0.0.1{authority}" if authority.startswith(":") else f"//{authority}")
        host = url.raw_host or ""
        if url.host and _HOST.fullmatch(host):
            return host, url.explicit_port
    raise ValueError("expected a host and perhaps a port up to 65535, such as gpu-1 or gpu-1:11434")
