"""TLS contexts from users' files. Errors are ValueErrors that name the file and the cause."""

import ssl
from functools import lru_cache
from pathlib import Path


def check_certificate(path: Path) -> Path:
    trusting(path)
    return path


def trusting(path: Path) -> ssl.SSLContext:
    """A client's context that trusts the certificates in the file, as it is now."""
    try:
        return _trusting(path, path.stat().st_mtime_ns)
    except ssl.SSLError:
        raise ValueError(f"{path} holds no certificate in PEM format") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None


class ServerCertificate:
    """One that can be replaced while Corral listens."""

    def __init__(self, cert: Path, key: Path | None):
        self.context = self._current = server_context(cert, key)
        # Loaded into the same context, a new certificate would only join one of another key type.
        self.context.sni_callback = self._use_current

    def replace(self, cert: Path, key: Path | None) -> None:
        self._current = server_context(cert, key)

    def _use_current(self, connection: ssl.SSLObject, *_: object) -> None:
        connection.context = self._current


def server_context(cert: Path, key: Path | None) -> ssl.SSLContext:
    for path in filter(None, (cert, key)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")  # or OpenSSL would prompt for one
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise ValueError(f"{key} is not the key of {cert}") from None
        raise ValueError(f"{cert} and its key must be in PEM format, with no passphrase") from None
    return context


@lru_cache(maxsize=64)
def _trusting(path: Path, modified: int) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=path)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the server's own certificate will do
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # home-made ones often lack its extensions
    return context
