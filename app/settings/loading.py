"""Merges flags, variables, `.env` and the YAML file, remembering which of them said what."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from app.settings.fields import Section
from app.settings.files import SettingsError, read_dotenv, read_yaml
from app.settings.schema import Settings

_PREFIX = "CORRAL_"
_DOTENV = Path(".env")


class _Layer(NamedTuple):
    origin: str
    values: dict[str, Any]


def load_settings(
    config: Path | None = None, backends: Sequence[str] = (), listen: str | None = None
) -> Settings:
    dotenv = read_dotenv(_DOTENV)
    named = os.environ.get("CORRAL_CONFIG") or dotenv.get("CORRAL_CONFIG", "")
    if config is None and named.strip():
        config = Path(named.strip()).expanduser()

    layers = [_Layer(str(config), read_yaml(config))] if config else []
    layers += _variable_layers(dotenv, f"{_DOTENV}: ")
    layers += _variable_layers(os.environ, "")
    if backends:
        layers.append(_Layer("the command line", {"backends": " ".join(backends)}))
    if listen:
        layers.append(_Layer("--listen", {"listen": listen}))

    merged: dict[str, Any] = {}
    for layer in layers:
        merged = _merge(merged, layer.values)
    try:
        return Settings.model_validate(merged)
    except ValidationError as invalid:
        errors = [e for e in invalid.errors() if e["type"] != "default_factory_not_called"]
        raise SettingsError("\n".join(_describe(error, layers) for error in errors)) from None


def _variable_layers(variables: Mapping[str, str], place: str) -> Iterator[_Layer]:
    for name, text in sorted(variables.items()):
        if not name.upper().startswith(_PREFIX) or not text.strip():
            continue
        path = name[len(_PREFIX) :].lower().split("__")
        # Others share the prefix: Kubernetes sets CORRAL_PORT for a service of that name.
        if not _resembles_a_setting(path[0]):
            continue
        value = _parse_variable(text.strip())
        for key in reversed(path):
            value = {key: value}
        yield _Layer(place + name, value)


def _resembles_a_setting(key: str) -> bool:
    names = [*Settings.model_fields, *_flattened_keys(), "strategy"]
    return bool(get_close_matches(key, names, cutoff=0.85))


def _flattened_keys() -> dict[str, str]:
    """Nested keys as they are often mistyped, with one underscore, and as they should be."""
    return {
        f"{outer}_{inner}": f"{outer}__{inner}"
        for outer, field in Settings.model_fields.items()
        if isinstance(field.default, Section)
        for inner in type(field.default).model_fields
    }


def _parse_variable(text: str) -> Any:
    try:
        return json.loads(text) if text[0] in "[{" else text
    except ValueError:
        return text  # such as [::1]:11434


def _merge(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    merged = dict(lower)
    for key, value in upper.items():
        both_nest = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_nest else value
    return merged


def _describe(error: ErrorDetails, layers: Sequence[_Layer]) -> str:
    location = [part for part in error["loc"] if part != "[key]"]
    origin = max(reversed(layers), key=lambda layer: _depth(layer.values, location)).origin
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return f"{origin}: {key.lstrip('.')}: {_advice(error)}"


def _depth(values: object, location: Sequence[str | int]) -> int:
    """How much of a location these values spell out."""
    if location and isinstance(values, dict) and location[0] in values:
        return 1 + _depth(values[location[0]], location[1:])
    return 0


def _advice(error: ErrorDetails) -> str:
    match error["type"]:
        case "extra_forbidden":
            return _suggest_key(error["loc"])
        case "missing":
            return "this key is required"
        case "model_type" if keys := _keys_at(error["loc"]):
            return f"expected `key: value` pairs under it, out of {', '.join(keys)}"
        case "tuple_type" | "frozen_set_type":
            return "expected a list, with `- ` before each item or all of them in [ ]"
        case "string_type":
            return "expected text; put it in quotes"
    return error["msg"].removeprefix("Value error, ").replace("Input should", "should")


def _suggest_key(location: Sequence[str | int]) -> str:
    known = _keys_at(location[:-1])
    fixes = {key: key for key in known}
    if len(location) == 1:
        fixes |= {flat: nested.replace("__", ".") for flat, nested in _flattened_keys().items()}
        fixes |= {nested.partition(".")[2]: nested for nested in list(fixes.values())}
    if not (close := get_close_matches(str(location[-1]).lower(), fixes, n=1)):
        return f"unknown setting; the ones here are {', '.join(known)}"
    fix = fixes[close[0]]
    variable = f" ({_PREFIX}{fix.replace('.', '__').upper()})" if "." in fix else ""
    return f"unknown setting; did you mean {fix}{variable}?"


def _keys_at(location: Sequence[str | int]) -> list[str]:
    section: type[Section] = Settings
    for part in location:
        if field := section.model_fields.get(str(part)):
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Section):
                    section = kind
    return list(section.model_fields)
