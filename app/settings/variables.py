"""`${NAME}` in a key, a header or a URL."""

import os
import re
from pathlib import Path

from app.settings.files import read_dotenv

_REFERENCE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")


def environment() -> dict[str, str]:
    return read_dotenv(Path(".env")) | dict(os.environ)


def expand_variables(value: object) -> object:
    """Errors never quote the value, which may hold a secret."""
    return _REFERENCE.sub(_value_of, value) if isinstance(value, str) else value


def _value_of(reference: re.Match[str]) -> str:
    # Left as it is, `${KEY:-x}` would be a key that anyone can guess.
    if not (name := reference[1]):
        raise ValueError("write a variable as ${NAME}, with nothing else in the braces")
    if not (value := environment().get(name, "").strip()):
        raise ValueError(f"the variable {name} is not set, or is empty")
    return value
