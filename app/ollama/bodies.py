"""Request bodies, decoded by the rules of Go's libraries.

A plain `json.loads(body)["model"]` can name a different model from the one that Ollama runs.
"""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import zstandard
from python_multipart import FormParser
from python_multipart.multipart import parse_options_header

from app.errors import ApiError
from app.ollama.wire import encode

MAX_VALUES = 1_000_000
"""Each value costs far more memory and time to decode than its bytes suggest."""
_CONTENT = re.compile(r"[^\s,:]")
_MAX_DECOMPRESSED = 20 * 2**20  # Ollama's own limit


class JsonBody:
    """The first JSON object of a body. Keys ignore case, the last wins, and null is no value."""

    def __init__(self, body: bytes, keeps_nulls: bool = False):
        """`keeps_nulls` leaves the nulls in nested values, for those who will pass them on."""
        if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
            raise ApiError(413, f"the request has over {MAX_VALUES:,} commas and brackets")
        self._text = body.decode(errors="replace").lstrip(" \t\r\n")
        if not self._text:
            raise ApiError(400, "missing request body")
        outermost: list[tuple[str, Any]] = []

        def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            nonlocal outermost
            outermost = pairs  # the outermost object is the last to close
            return {key: value for key, value in pairs if keeps_nulls or value is not None}

        decoder = json.JSONDecoder(object_pairs_hook=build_object, parse_constant=_refuse_constant)
        try:
            value, _ = decoder.raw_decode(self._text)
        except RecursionError:
            raise ApiError(400, "the request's JSON is nested too deeply") from None
        except ValueError as error:
            raise ApiError(400, f"the request is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise ApiError(400, "the request must be a JSON object")
        self._pairs = [(fold(key), item) for key, item in outermost if item is not None]
        self.fields: dict[str, Any] = dict(self._pairs)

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
        kept = [text for key, text in self._members() if fold(key) not in changes]
        return "".join(["{", *(f"{text}," for text in kept)]).encode() + encode(changes)[1:]

    def _members(self) -> Iterator[tuple[str, str]]:
        text, decoder, end = self._text, json.JSONDecoder(), 1
        while text[start := _skip_punctuation(text, end)] != "}":
            key, end = decoder.raw_decode(text, start)
            _, end = decoder.raw_decode(text, _skip_punctuation(text, end))
            yield key, text[start:end]


def fold(key: str) -> str:
    """As Go matches keys. `casefold` goes further, and would read meßages as messages."""
    return key.lower().replace("\N{LATIN SMALL LETTER LONG S}", "s")


def decompress(body: bytes, max_size: int) -> bytes:
    limit = min(max_size, _MAX_DECOMPRESSED)
    decompressor = zstandard.ZstdDecompressor(max_window_size=8 * 2**20)
    try:
        plain = decompressor.stream_reader(io.BytesIO(body), read_across_frames=True).read(
            limit + 1
        )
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
