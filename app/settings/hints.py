"""Turns pydantic's errors into advice."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import get_args

from pydantic_core import ErrorDetails

from app.settings.fields import Section
from app.settings.schema import Settings

PREFIX = Settings.model_config.get("env_prefix", "")


def resembles_a_setting(key: str) -> bool:
    names = [*Settings.model_fields, *_flattened_keys(), "strategy"]
    return bool(get_close_matches(key, names, cutoff=0.85))


def advice(error: ErrorDetails) -> str:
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
    variable = f" ({PREFIX}{fix.replace('.', '__').upper()})" if "." in fix else ""
    return f"unknown setting; did you mean {fix}{variable}?"


def _keys_at(location: Sequence[str | int]) -> list[str]:
    section: type[Section] = Settings
    for part in location:
        if field := section.model_fields.get(str(part)):
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Section):
                    section = kind
    return list(section.model_fields)


def _flattened_keys() -> dict[str, str]:
    """Nested keys as they are often mistyped, with one underscore, and as they should be."""
    return {
        f"{outer}_{inner}": f"{outer}__{inner}"
        for outer, field in Settings.model_fields.items()
        if isinstance(field.default, Section)
        for inner in type(field.default).model_fields
    }
