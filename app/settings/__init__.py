"""Typed settings, and where they come from."""

from dataclasses import dataclass

from app.settings.backends import BackendSettings
from app.settings.files import SettingsError
from app.settings.loading import load_settings
from app.settings.schema import Settings

__all__ = ["BackendSettings", "Settings", "SettingsError", "SettingsRef", "load_settings"]


@dataclass(slots=True)
class SettingsRef:
    """The settings in force. Parts look here at each use, so that a reload is one assignment."""

    current: Settings
