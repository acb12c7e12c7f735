"""pydantic-settings' sources, which here also say where each value came from."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo
from pydantic_settings import (
    DotEnvSettingsSource,
    EnvSettingsSource,
    InitSettingsSource,
    YamlConfigSettingsSource,
)

from app.settings.files import read_dotenv, read_yaml
from app.settings.hints import PREFIX, resembles_a_setting
from app.settings.schema import Settings


class Origin(NamedTuple):
    name: str
    """The flag, variable or file, as an error names it."""
    values: Mapping[str, Any]


class Flag(InitSettingsSource):
    def __init__(self, name: str, **values: object):
        super().__init__(Settings, values)
        self._name = name

    def origins(self) -> Iterator[Origin]:
        yield Origin(self._name, self.init_kwargs)


class YamlFile(YamlConfigSettingsSource):
    def _read_files(self, files: Any, deep_merge: bool = False) -> dict[str, Any]:
        return read_yaml(files)  # the library would pass over a file that is missing

    @property
    def path(self) -> Path:
        return Path(str(self.yaml_file_path))

    def keys(self) -> set[str]:
        """It counts as empty if it breaks off after `clients:`."""
        return set() if self.init_kwargs.get("clients", ()) is None else set(self.init_kwargs)

    def origins(self) -> Iterator[Origin]:
        yield Origin(str(self.path), self.init_kwargs)


class Environment(EnvSettingsSource):
    _place = ""

    def _load_env_vars(self) -> Mapping[str, str | None]:
        variables = super()._load_env_vars().items()
        return {name: text.strip() for name, text in variables if text and text.strip()}

    def decode_complex_value(self, field_name: str, field: FieldInfo | None, value: Any) -> Any:
        """A list may be JSON, or `a,b`, which its field splits."""
        try:
            return json.loads(value) if value[0] in "[{" else value
        except ValueError:
            return value  # such as [::1]:11434

    def __call__(self) -> dict[str, Any]:
        """Adds misspelt variables, which the library would ignore, so that they get an error."""
        return {path[0]: {path[-1]: ""} for _, path in self._paths()} | super().__call__()

    def origins(self) -> Iterator[Origin]:
        for name, path in self._paths():
            value = self.decode_complex_value(name, None, self.env_vars[name])
            for key in reversed(path):
                value = {key: value}
            yield Origin(self._place + name.upper(), value)

    def _paths(self) -> Iterator[tuple[str, list[str]]]:
        for name in self.env_vars:
            path = name[len(PREFIX) :].split("__")
            # Others share the prefix: Kubernetes sets CORRAL_PORT for a service of that name.
            if name.upper().startswith(PREFIX) and resembles_a_setting(path[0]):
                yield name, path


class Dotenv(Environment, DotEnvSettingsSource):
    _place = ".env: "
    path = Path(".env")

    def keys(self) -> set[str]:
        ours = (name.upper() for name in self.env_vars if name.upper().startswith(PREFIX))
        return {name.removeprefix(PREFIX).partition("__")[0].lower() for name in ours}

    def _read_env_file(self, file_path: Path) -> Mapping[str, str | None]:
        # The library would expand a `$` in a key, and reads only one encoding.
        return {name.lower(): text for name, text in read_dotenv(file_path).items()}
