"""Loads the settings from flags, variables, `.env` and the YAML file, in that order of rank."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from app.settings.files import SettingsError
from app.settings.guard import SourceGuard
from app.settings.hints import advice
from app.settings.schema import Settings
from app.settings.sources import Dotenv, Environment, Flag, Origin, YamlFile
from app.settings.variables import environment

_VARIABLES = {
    "CORRAL_CLIENTS": "clients",
    "CORRAL_CONFIG": "config",
    "CORRAL_STATE__PATH": "state",
    "CORRAL_CLUSTER__URL": "cluster",
}


def load_settings(
    config: Path | None = None,
    backends: Sequence[str] = (),
    listen: str | None = None,
    strategy: str | None = None,
    guard: SourceGuard | None = None,
) -> Settings:
    dotenv = Dotenv(Settings, ".env", dotenv_filtering="only_existing")
    named = os.environ.get("CORRAL_CONFIG") or dotenv.env_vars.get("corral_config") or ""
    if config is None and named.strip():
        config = Path(named.strip()).expanduser()

    sources: list[Flag | Environment | YamlFile] = []
    if listen:
        sources.append(Flag("--listen", listen=listen))
    if strategy:
        sources.append(Flag("--strategy", routing={"strategy": strategy}))
    if backends:
        sources.append(Flag("the command line", backends=" ".join(backends)))
    sources += [Environment(Settings), dotenv]
    if config:
        sources.append(YamlFile(Settings, config))
    try:
        settings = Settings(_build_sources=(tuple(sources), {}))  # type: ignore[call-arg]
    except ValidationError as invalid:
        origins = [origin for source in sources for origin in source.origins()]
        errors = [e for e in invalid.errors() if e["type"] != "default_factory_not_called"]
        raise SettingsError("\n".join(_describe(error, origins) for error in errors)) from None
    if guard:
        guard.check(_contents(sources, settings), settings)
    return settings


def _contents(
    sources: Sequence[Flag | Environment | YamlFile], settings: Settings
) -> dict[str, set[str]]:
    """For each file or variable that can be emptied by mistake, the settings that it has."""
    contents, variables = {}, {"CORRAL_CLIENTS": ""} | environment()
    for name in variables.keys() & _VARIABLES.keys():
        keys = {_VARIABLES[name]} if variables[name].strip() else set()
        contents[f"{name}, for {settings.listen.authority},"] = keys
    for source in sources:
        if isinstance(source, Dotenv | YamlFile):
            contents[str(source.path.absolute())] = source.keys()
    return contents


def _describe(error: ErrorDetails, origins: Sequence[Origin]) -> str:
    location = [part for part in error["loc"] if part != "[key]"]
    origin = max(origins, key=lambda each: _depth(each.values, location))
    problem = advice(error)
    # In { }, YAML takes all of `key:secret` for a key.
    if (
        error["type"] == "extra_forbidden"
        and (run_on := re.match(r"(\w+)[:= ]", str(location[-1])))
        and error["input"] is None
    ):
        location[-1], problem = run_on[1], "write a colon and a space before its value"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return f"{origin.name}: {key.lstrip('.')}: {problem}"


def _depth(values: object, location: Sequence[str | int]) -> int:
    """How much of a location these values spell out."""
    if location and isinstance(values, dict) and location[0] in values:
        return 1 + _depth(values[location[0]], location[1:])
    return 0
