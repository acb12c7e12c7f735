"""Reads settings files however an editor saved them."""

import io
import logging
import re
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values
from dotenv.parser import parse_stream

from app.settings.encodings import encoding_of

log = logging.getLogger("corral")

_MAX_SIZE = 2**20
_VERBATIM = ("prompt", "system", "body", "default", "stop")
"""In what a model or a service will read, odd spaces are the writer's own."""
_NO_BREAK = "\N{NO-BREAK SPACE}"
_FLOAT = re.compile(r"-?((0|[1-9][0-9]*)?\.[0-9]+|[1-9][0-9]*(?=[eE]))([eE][-+]?[0-9]{1,2})?$")


class SettingsError(Exception):
    """Its text names the place, the cause and the likely fix."""


class Numeral(str):
    """An unquoted `0.50` or `1e-5`: text in a name, but a number in what is sent as JSON."""


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str):
        self._as_saved = text
        super().__init__(_tidy(text))

    def _restore_spaces(self, node: yaml.Node) -> None:
        if not isinstance(node, yaml.ScalarNode):
            for item in node.value:
                self._restore_spaces(item[1] if isinstance(item, tuple) else item)
            return
        saved = self._as_saved[node.start_mark.index : node.end_mark.index]
        saved = re.sub(r"(?m)^[ \xa0]+", lambda indent: " " * len(indent[0]), saved)
        if saved != _tidy(saved):
            with suppress(yaml.YAMLError):
                text = yaml.load(saved, yaml.BaseLoader)
                if isinstance(text, str) and text.split() == node.value.split():
                    node.value = text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """YAML lets a repeated key silently discard the first."""
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is given twice; merge the two"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value in _VERBATIM:
                    self._restore_spaces(value)
        return super().construct_mapping(node, deep)

    def construct_plain(self, node: yaml.ScalarNode) -> object:
        """A label `no`, a name `007` and a tag `1.10` stay as they were typed."""
        text = str(self.construct_scalar(node))
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", text):
            number = float(text) if "." in text else int(text)
            if str(number) == text:
                return number
        return Numeral(text) if _FLOAT.match(text) else text


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, None)  # PyYAML's misses 1e-5
for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_plain)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        data = _Loader(_unfenced(read_text(path))).get_single_data()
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
    text = _tidy(read_text(path))
    # The library skips what it cannot parse. That suits other programs' lines, but not our keys.
    for lines, start in (each.original for each in parse_stream(io.StringIO(text)) if each.error):
        if ours := re.search(r"(?im)^[^#=\n]*\b(CORRAL_\w+)", lines):
            line = start + lines.removesuffix(lines.lstrip()).count("\n")
            advice = "write NAME=value or NAME='value', and close each quote"
            raise SettingsError(f"{path}, line {line}: {ours[1]} cannot be read; {advice}")
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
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
    return re.sub(r"\r\n?", "\n", raw.decode(encoding)).removesuffix("\n") + "\n"


def _unfenced(text: str) -> str:
    """An example may be pasted with the lines of backticks that were around it."""
    return re.sub(r"\A(\s*)```\w* *$|^```\s*\Z", r"\1", text, flags=re.MULTILINE)


def _tidy(text: str) -> str:
    """Text pasted from a web page has no-break spaces, and YAML refuses a trailing tab."""
    lines = text.replace(_NO_BREAK, " ").split("\n")
    return "\n".join(line.rstrip(" \t").ljust(len(line)) for line in lines)  # positions stay


def _explain(problem: str) -> str:
    if r"'\t'" in problem:
        return "YAML does not allow a tab here; use spaces"
    if "unhashable key" in problem:
        return 'a value that starts with {{ needs quotes, as in "{{ input }}"'
    if "but got '{'" in problem:
        return 'inside { } or [ ], a value with a brace needs quotes, as in "${NAME}"'
    # PyYAML's own words would show the value, which may be a key.
    if re.search("undefined (alias|tag)|constructor for the tag '!", problem):
        return "a value that starts with ! or * needs quotes, unless it names an earlier &anchor"
    if "given twice" in problem:
        return problem
    return f"{problem}; check the indentation, and quote values that hold *, # or ': '"
