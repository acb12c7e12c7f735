"""The container's health check: `python -m app.boot.image`. It exits with 0 if Corral answers."""

import http.client
import ssl
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir
from urllib.parse import urlsplit

_TIMEOUT = 4


def announce(url: str) -> None:
    """For the check, which is not given the server's flags."""
    with suppress(OSError):
        _address_file().write_text(url)


def is_alive() -> bool:
    url = urlsplit(_address())
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.hostname or "", url.hostname or "")
    connection = http.client.HTTPConnection(host, url.port, _TIMEOUT)
    if url.scheme == "https":
        unverified = ssl._create_unverified_context()  # the certificate is for its public name
        connection = http.client.HTTPSConnection(
            host, url.port, timeout=_TIMEOUT, context=unverified
        )
    connection.request("GET", "/healthz")
    return connection.getresponse().status == 200


def _address() -> str:
    with suppress(OSError):
        return _address_file().read_text()
    from app.settings import load_settings  # a read-only container could not announce it

    settings = load_settings()
    return f"{'https' if settings.tls.cert else 'http'}://{settings.listen.authority}"


def _address_file() -> Path:
    return Path(gettempdir()) / "corral-address"


if __name__ == "__main__":
    sys.exit(not is_alive())
