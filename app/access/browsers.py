"""The Host and Origin checks with which Ollama keeps web pages away from it."""

import socket
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import ip_address, ip_network

from app.settings import Settings

_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
_LOCAL_NETWORKS = [
    ip_network(network)
    for network in (
        *("127.0.0.0/8", "0.0.0.0/32", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"),
        *("::1/128", "::/128", "fc00::/7"),
    )
]
_DEFAULT_ORIGINS = (
    *(
        f"{scheme}://{host}{port}"
        for scheme in ("http", "https")
        for host in ("localhost", "127.0.0.1", "0.0.0.0")
        for port in ("", ":*")
    ),
    *(f"{scheme}://*" for scheme in ("app", "file", "tauri", "vscode-webview", "vscode-file")),
)


def is_allowed_host(host: str, settings: Settings) -> bool:
    """A name that someone else's DNS could point at this machine is not allowed."""
    return len(host) < 300 and _is_allowed_host(host.lower(), settings.allowed_hosts)


def is_allowed_origin(origin: str, host: str, settings: Settings) -> bool:
    return "*" in settings.allowed_origins or is_trusted_origin(origin, host, settings)


def is_trusted_origin(origin: str, host: str, settings: Settings) -> bool:
    """Allowed by name. A lone `*` lets every page ask, but must not let them all administer."""
    if origin in (f"http://{host}", f"https://{host}"):
        return True
    named = (pattern for pattern in settings.allowed_origins if pattern != "*")
    return any(_matches(origin, pattern) for pattern in (*_DEFAULT_ORIGINS, *named))


@lru_cache(maxsize=256)
def _is_allowed_host(host: str, extra: tuple[str, ...]) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if any(_matches(spelling, pattern) for pattern in extra for spelling in (name, host)):
        return True
    try:
        address = ip_address(name)
    except ValueError:
        own_names = ("", "localhost", socket.gethostname().lower())
        return name in own_names or name.endswith(_LOCAL_SUFFIXES)
    return any(address in network for network in _LOCAL_NETWORKS) or _is_own_address(name)


def _is_own_address(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))  # only succeeds for an address of this machine
    except OSError:
        return False
    return True


def _matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text.lower(), pattern.lower().replace("[", "[[]"))
