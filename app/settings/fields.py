"""The kinds of value that settings have, each with the spellings that it accepts."""

import re
from collections.abc import Iterable
from hashlib import sha256
from importlib.util import find_spec
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from app.protocol.names import parse_name
from app.protocol.options import check_options
from app.protocol.routes import COUNTING, Kind, find_route
from app.settings.files import Numeral
from app.settings.units import parse_duration, parse_size
from app.settings.variables import expand_variables

OWN_PATHS = ("/corral", "/healthz", "/readyz", "/metrics")

_JOINER = re.compile(r"(?<=[^\x00-\x7f])[\u200c\u200d](?=[^\x00-\x7f])")
"""As within an emoji, or a Persian word."""


def as_list(value: object) -> object:
    """Variables and flags give a list as `a,b` or `a b`."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def with_numbers(value: object) -> object:
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(with_numbers, value)]
    return float(value) if isinstance(value, Numeral) else value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def parse_slots(value: object) -> int | None:
    if value is None or _lower(value) == "auto":
        return None
    if not str(value).strip().isdecimal() or int(str(value)) < 1:
        raise ValueError(f"{value!r} is neither auto nor a whole number from 1")
    return int(str(value))


def _check_quotes(text: str) -> str:
    if re.fullmatch(r"[\u2018-\u201f].*[\u2018-\u201f]", text):
        raise ValueError('curly quotes would be part of the value; use straight ones, as in "a"')
    return text


def check_name(name: str) -> str:
    if not 0 < len(name) <= 200 or "\n" in name:
        raise ValueError(f"{name!r} must be one line of 1 to 200 characters")
    if hidden := [each for each in _JOINER.sub("", name) if not each.isprintable()]:
        raise ValueError(f"{name!r} has the invisible character U+{ord(hidden[0]):04X}; remove it")
    return name


def check_model(name: str) -> str:
    try:
        parse_name(name)
    except ValueError:
        raise ValueError(f"{name!r} is not a model name, such as llama3.2 or qwen3:8b") from None
    return name


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def _check_model_or_pattern(name: str) -> str:
    return check_name(name) if is_pattern(name) else check_model(name)


def _check_extra_route(path: str) -> str:
    if not re.fullmatch(r"(/[\w-][\w.-]*)+", path, re.ASCII):
        raise ValueError(f"{path!r} is not a path, such as /completion")
    route = find_route(path)
    is_inference = not route or route.kind in (Kind.GENERATE, Kind.EMBED) or route in COUNTING
    if path.startswith(OWN_PATHS) or not is_inference:
        raise ValueError(f"{path} is a route that Corral has, and not for inference")
    return path


def parse_keep_alive(value: object) -> float:
    """Ollama takes zero to mean at once, and anything below it to mean for ever."""
    text = str(value).strip()
    return -parse_duration(text[1:]) if text.startswith("-") else _duration_or_zero(text)


def _duration_or_zero(value: object) -> float:
    return 0 if re.fullmatch(r"0+[a-z]*", str(value).strip()) else parse_duration(value)


def _check_not_months(age: object) -> object:
    """What is older is deleted, so a guess could not be undone."""
    if re.fullmatch(r"[0-9.]+ *M", str(age).strip()):
        raise ValueError(f"{age!r} could be minutes or months; write 30m, or days as in 180d")
    return age


def check_user_header(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise ValueError(f"{name!r} is not a header's name, such as X-OpenWebUI-User-Email")
    if name in ("authorization", "x-api-key", "cookie"):
        raise ValueError(f"{name} holds a secret, and users' names are logged")
    return name


def check_sha256(digest: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("expected 64 hexadecimal digits, as `corral key NAME` prints")
    return digest


def _check_store_url(url: str) -> str:
    url = re.sub(r"^valkey", "redis", url)
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("expected a URL such as redis://valkey:6379")
    if find_spec("redis") is None:
        raise ValueError("this needs the redis package; install Corral as '.[cluster]'")
    return url


def _expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"the home folder in {path} is not known; give the whole path") from None


def hash_key(key: str) -> str:
    return sha256(key.encode(errors="replace")).hexdigest()


def _check_origin(origin: str) -> str:
    if "*" not in origin and "://" not in origin:
        raise ValueError(f"{origin!r} needs a scheme, as in https://{origin}")
    return origin.rstrip("/")


def _check_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
            raise ValueError(f"the header {name!r} must be one line of ASCII")
    return {name.lower(): value for name, value in headers.items()}


def repeated(values: Iterable[str]) -> str | None:
    seen = set()
    for value in values:
        if value in seen:
            return value
        seen.add(value)
    return None


Duration = Annotated[float, PlainValidator(parse_duration)]
DurationOrZero = Annotated[float, PlainValidator(_duration_or_zero)]
NotMonths = BeforeValidator(_check_not_months)
Size = Annotated[int, PlainValidator(parse_size)]
File = Annotated[Path, AfterValidator(_expand_home)]
Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, AfterValidator(check_name)]
Model = Annotated[str, AfterValidator(check_model)]
ModelOrPattern = Annotated[str, AfterValidator(_check_model_or_pattern)]
ExtraRoute = Annotated[str, AfterValidator(_check_extra_route)]
Numbers = BeforeValidator(with_numbers)
# Not JsonValue, whose strings would be stripped: a stop sequence may be a line break.
Options = Annotated[dict[str, Any], AfterValidator(check_options), Numbers]
Word = Annotated[str, AfterValidator(_check_quotes)]
Words = Annotated[tuple[Word, ...], BeforeValidator(as_list)]
Labels = Annotated[frozenset[Word], BeforeValidator(as_list)]
Network = Annotated[
    IPv4Network | IPv6Network, PlainValidator(lambda text: ip_network(str(text).strip(), False))
]
Networks = Annotated[tuple[Network, ...], BeforeValidator(as_list)]
Expanded = BeforeValidator(expand_variables)
Origin = Annotated[Word, AfterValidator(_check_origin), Expanded]
Secret = Annotated[str, Field(min_length=1), AfterValidator(_check_quotes), Expanded]
StoreUrl = Annotated[str, AfterValidator(_check_store_url), Expanded]
Headers = Annotated[dict[str, Annotated[str, Expanded]], AfterValidator(_check_headers)]
AnyCase = BeforeValidator(_lower)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
