"""Refuses settings whose source has been emptied, since with no clients anyone may come in."""

from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from platformdirs import user_data_path

from app.settings.files import SettingsError
from app.settings.schema import Settings

_LEAD_TO_KEYS = {"clients", "state", "cluster", "config"}


class SourceGuard:
    """An editor or a deployment tool empties a file before it writes it.

    A source that has said where the keys are is remembered across restarts, by an empty file.
    """

    def __init__(self) -> None:
        self._in_use: set[str] = set()

    def check(self, contents: Mapping[str, set[str]], settings: Settings) -> None:
        """`contents` has each source's top-level settings."""
        has_clients = any("clients" in keys for keys in contents.values())
        for name in (name for name, keys in contents.items() if not keys):
            if name in self._in_use:
                raise SettingsError(f"{name} is empty or missing; is it still being written?")
            if not has_clients and _has_led_to_keys(name):
                problem = f"{name} is empty or missing, and last time it led to clients or keys"
                advice = "to let anyone in, set `clients: []` or CORRAL_CLIENTS=[]"
                raise SettingsError(f"{problem}; {advice}")
        self._in_use = {name for name, keys in contents.items() if keys}
        is_guarded = bool(settings.clients or settings.state.path or settings.cluster.url)
        for name, keys in contents.items():
            _remember(name, is_guarded and bool(keys & _LEAD_TO_KEYS))


def _marker(name: str) -> Path:
    digest = sha256(name.encode(errors="replace")).hexdigest()[:16]
    return user_data_path("corral", appauthor=False) / f"settings-{digest}-had-keys"


def _has_led_to_keys(name: str) -> bool:
    with suppress(OSError):
        return _marker(name).exists()
    return False


def _remember(name: str, leads_to_keys: bool) -> None:
    with suppress(OSError):
        if leads_to_keys:
            _marker(name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _marker(name).touch(mode=0o600)
        else:
            _marker(name).unlink(missing_ok=True)
