"""Request bodies, decoded by the rules of Go's libraries.

A plain `json.loads(body)["model"]` can name a different model from the one that Ollama runs.
"""

import io
import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

import msgspec
import zstandard
from python_multipart import FormParser
from python_multipart.multipart import parse_options_header

from app.errors import ApiError
from app.ollama.wire import encode

MAX_VALUES = 1_000_000
"""Each value costs far more memory and time to decode than its bytes suggest."""
_CONTENT = re.compile(r"[^\s,:]")
_LARGE = 2**18
_BULKY = ("messages", "images", "input", "prompt")
_KEY = re.compile(rb'\s*[{,]\s*("(\w*)"\s*:\s*)')
_END = re.compile(rb"\s*}\s*")
_MAX_DECOMPRESSED = 20 * 2**20  # Ollama's own limit


class JsonBody:
    """The first JSON object of a body. Keys ignore case, the last wins, and null is no value."""

    def __init__(self, body: bytes, keeps_nulls: bool = False):
        """`keeps_nulls` leaves the nulls in nested values, for those who will pass them on."""
        if len(body) > MAX_VALUES and _has_too_many_values(body):
            raise ApiError(413, f"the request has over {MAX_VALUES:,} commas and brackets")
        self._body = body
        self._decoder = _KEEPING_NULLS if keeps_nulls else _DROPPING_NULLS
        self._large = _split_members(body) if len(body) > _LARGE else None

    @cached_property
    def fields(self) -> dict[str, Any]:
        return dict(self._pairs)

    def every(self, key: str) -> list[Any]:
        """All values given for a key, for checks that a repeated key must not slip past."""
        return [value for name, value in self._pairs if name == key]

    def text(self, key: str) -> str:
        value = self.fields.get(key, "")
        if not isinstance(value, str):
            raise ApiError(400, f"{key} must be a string")
        return value

    def overriding(self, changes: Mapping[str, object]) -> bytes:
        """The body with some fields replaced, and all others as the client wrote them."""
        members = self._members() if self._large is None else (each[:2] for each in self._large)
        kept = (part for key, text in members if fold(key) not in changes for part in (text, b","))
        return b"".join([b"{", *kept, encode(changes)[1:]])

    @cached_property
    def _pairs(self) -> list[tuple[str, Any]]:
        pairs = (
            _outermost_pairs(self._body, self._decoder)
            if self._large is None
            else [(key, self._decode_member(key, value)) for key, _, value in self._large]
        )
        return [(fold(key), value) for key, value in pairs if value is not None]

    def _decode_member(self, key: str, value: msgspec.Raw) -> Any:
        if key in _BULKY:
            with suppress(ValueError, RecursionError):  # Go accepts more than msgspec does
                decoded = msgspec.json.decode(value)
                return decoded if self._decoder is _KEEPING_NULLS else _without_nulls(decoded)
        return _outermost_pairs(b'{"":%s}' % value, self._decoder)[0][1]

    def _members(self) -> Iterator[tuple[str, bytes | memoryview]]:
        _outermost_pairs(self._body, self._decoder)  # raises if it is not valid
        text, decoder = self._body.decode(errors="replace"), json.JSONDecoder()
        end = text.index("{") + 1
        while text[start := _skip_punctuation(text, end)] != "}":
            key, end = decoder.raw_decode(text, start)
            _, end = decoder.raw_decode(text, _skip_punctuation(text, end))
            yield key, text[start:end].encode()


class _Decoder(threading.local):
    """Keeps the outermost object's pairs, in which a key may repeat."""

    def __init__(self, keeps_nulls: bool):
        self.pairs: list[tuple[str, Any]] = []
        self._keeps_nulls = keeps_nulls
        self.decode = json.JSONDecoder(
            object_pairs_hook=self._build, parse_constant=_refuse_constant
        ).raw_decode

    def _build(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        self.pairs = pairs  # the outermost object is the last to close
        return {key: value for key, value in pairs if value is not None or self._keeps_nulls}


def _outermost_pairs(body: bytes, decoder: _Decoder) -> list[tuple[str, Any]]:
    if not (text := body.decode(errors="replace").lstrip(" \t\r\n")):
        raise ApiError(400, "missing request body")
    try:
        if not isinstance(decoder.decode(text)[0], dict):
            raise ApiError(400, "the request must be a JSON object")
        return decoder.pairs
    except RecursionError:
        raise ApiError(400, "the request's JSON is nested too deeply") from None
    except ValueError as error:
        raise ApiError(400, f"the request is not valid JSON: {error}") from None
    finally:
        decoder.pairs = []


def _has_too_many_values(body: bytes) -> bool:
    """In slices, since `in` passes over an image far faster than `count` does."""
    slices = (body[start : start + _LARGE] for start in range(0, len(body), _LARGE))
    return sum(each.count(mark) for each in slices for mark in b",[{" if mark in each) > MAX_VALUES


def _split_members(body: bytes) -> list[tuple[str, memoryview, msgspec.Raw]] | None:
    """Each key with its whole member and its value, uncopied. None if the body is at all odd.

    Decoding a large body as one text would take four bytes a character if it had one emoji.
    """
    try:
        values = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return None
    members, end = [], 0
    for key, value in values.items():  # a repeated key makes this walk lose its place
        found = _KEY.match(body, end)
        if not found or found[2] != key.encode() or not body.startswith(value, found.end()):
            return None
        end = found.end() + len(value)
        members.append((key, memoryview(body)[found.start(1) : end], value))
    return members if _END.fullmatch(body, end) else None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def fold(key: str) -> str:
    """As Go matches keys. `casefold` goes further, and would read meßages as messages."""
    return key.lower().replace("\N{LATIN SMALL LETTER LONG S}", "s")


def decompress(body: bytes, max_size: int) -> bytes:
    limit = min(max_size, _MAX_DECOMPRESSED)
    decompressor = zstandard.ZstdDecompressor(max_window_size=8 * 2**20)
    try:
        reader = decompressor.stream_reader(io.BytesIO(body), read_across_frames=True)
        plain = reader.read(limit + 1)
    except zstandard.ZstdError:
        raise ApiError(400, "the request body is not valid zstd") from None
    if len(plain) > limit:
        raise ApiError(413, f"the request is over {limit:,} bytes once decompressed")
    return plain


def form_field(body: bytes, content_type: str, name: str) -> str:
    """The first value of a multipart form's field, or the empty string."""
    kind, parameters = parse_options_header(content_type.encode())
    boundary = parameters.get(b"boundary")
    if kind.lower() != b"multipart/form-data" or not boundary:
        raise ApiError(400, "the request must be a multipart form")
    if body.count(b"--" + boundary) > 1000:  # Go's limit
        raise ApiError(413, "the form has over 1,000 parts")
    fields: list[Any] = []
    with suppress(ValueError):  # the backend judges whatever follows the field
        FormParser(
            "multipart/form-data",
            on_field=fields.append,
            on_file=None,
            boundary=boundary,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        ).write(body)
    values = (field.value or b"" for field in fields if field.field_name == name.encode())
    return next(values, b"").decode(errors="replace")


def _skip_punctuation(text: str, position: int) -> int:
    found = _CONTENT.search(text, position)
    assert found
    return found.start()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_KEEPING_NULLS, _DROPPING_NULLS = _Decoder(keeps_nulls=True), _Decoder(keeps_nulls=False)
