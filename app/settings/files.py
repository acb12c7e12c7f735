"""Reads settings files however an editor saved them."""

import io
import logging
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

from app.encodings import encoding_of

log = logging.getLogger("corral")

_MAX_SIZE = 2**20


class SettingsError(Exception):
    """Its text names the place, the cause and the likely fix."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """YAML lets a repeated key silently discard the first."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is given twice; merge the two"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_plain(self, node: yaml.ScalarNode) -> object:
        """A label `no`, a name `007` and a tag `1.10` stay as they were typed."""
        text = str(self.construct_scalar(node))
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        for number in (int, float):
            if re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", text) and ("." in text) == (
                number is float
            ):
                return number(text) if str(number(text)) == text else text
        return text


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_plain)


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        data = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Not str(error), which quotes the line, and the line may hold a secret.
        place = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        raise SettingsError(f"{place}: {_explain(error.problem or '')}") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise SettingsError(f"{path}: this is not a YAML text file") from None
    if data is not None and not isinstance(data, dict):
        raise SettingsError(f"{path}: expected `key: value` lines, such as `backends: [gpu-1]`")
    return {str(key): value for key, value in (data or {}).items()}


def read_dotenv(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    values = dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_SIZE + 1)
    except OSError as error:
        raise SettingsError(f"{path}: cannot be read: {error.strerror}") from None
    if len(raw) > _MAX_SIZE:
        raise SettingsError(f"{path}: a settings file is at most 1 MiB; is this the right one?")
    if not (encoding := encoding_of(raw)):
        raise SettingsError(f"{path}: this is not a text file; save it as UTF-8")
    if not encoding.startswith("utf"):
        log.warning("%s is not Unicode, and was read as %s; save it as UTF-8", path, encoding)
    text = raw.decode(encoding).replace("\N{NO-BREAK SPACE}", " ")
    return "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", text)) + "\n"


def _explain(problem: str) -> str:
    if r"'\t'" in problem:
        return "YAML does not allow a tab here; use spaces"
    if "unhashable key" in problem:
        return 'a value that starts with {{ needs quotes, as in "{{ input }}"'
    if "given twice" in problem:
        return problem
    return f"{problem}; check the indentation, and quote values that hold *, # or ': '"
