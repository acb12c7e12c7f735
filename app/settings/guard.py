"""Refuses settings whose source has been emptied, since with no clients anyone may come in."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from platformdirs import user_data_path

from app.settings.files import SettingsError
from app.settings.schema import Settings

log = logging.getLogger("corral")

_LEAD_TO_KEYS = {"clients", "state", "cluster", "config"}


def keys_marker(source: str) -> Path:
    """A file that remembers that keys came from a source, somewhere that outlasts the source."""
    digest = sha256(source.encode(errors="replace")).hexdigest()[:16]
    return user_data_path("corral", appauthor=False) / f"{digest}-had-keys"


class SourceGuard:
    """An editor empties a file before it writes it, and a variable is easily lost."""

    def __init__(self) -> None:
        self._in_use: set[str] | None = None

    def check(self, contents: Mapping[str, set[str]], settings: Settings) -> None:
        """`contents` has each source's top-level settings."""
        names_clients = any("clients" in keys for keys in contents.values())
        before = {name: _recall(name) for name in contents}
        for name in (name for name, keys in contents.items() if not keys):
            if name in (self._in_use or ()):
                raise SettingsError(f"{name} is empty or missing; is it still being written?")
            if before[name] and not names_clients:
                problem = f"{name} is empty or missing, and last time it led to clients or keys"
                advice = "to let anyone in, set `clients: []` or CORRAL_CLIENTS=[]"
                raise SettingsError(f"{problem}; {advice}")
        if self._in_use is None and "clients" in before.values() and not settings.clients:
            log.error("the settings had clients last time, and now have none: their keys are OFF")

        self._in_use = {name for name, keys in contents.items() if keys}
        has_own_store = settings.state.path or settings.cluster.url
        guarded = "clients" if settings.clients else "a store" if has_own_store else ""
        for name, keys in contents.items():
            _remember(name, guarded if keys & _LEAD_TO_KEYS else "")


def _recall(source: str) -> str:
    with suppress(OSError, ValueError):
        return keys_marker(source).read_text() or "clients"  # a full disk leaves it empty
    return ""


def _remember(source: str, what: str) -> None:
    marker = keys_marker(source)
    with suppress(OSError):
        if what:
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker.touch(mode=0o600)
            marker.write_text(what)
        else:
            marker.unlink(missing_ok=True)
