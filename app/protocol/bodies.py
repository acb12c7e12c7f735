"""A request's JSON, read by the rules of Go's libraries, and edited without being read again.

A plain `json.loads(body)["model"]` can name a different model from the one that Ollama runs.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import msgspec

from app.protocol.errors import ApiError
from app.protocol.wire import encode

MAX_VALUES = 1_000_000
"""Each value costs far more memory and time to decode than its bytes suggest."""
MAX_FIELDS = 1000
_SLICE = 2**18
_BULKY = ("messages", "images", "input", "prompt")
_KEY = re.compile(rb'\s*[{,]\s*"(\w*)"\s*:\s*')
_END = re.compile(rb"\s*}\s*")
_NULL = re.compile(rb":\s*null")
_ODD_KEY = re.compile(r'[ \t\r\n]*([{,])[ \t\r\n]*("(?:[^"\\]++|\\.)*+")[ \t\r\n]*:[ \t\r\n]*')
_ODD_END = re.compile(r"[ \t\r\n]*}")
_UNREAD: Any = object()

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode


class _Member:
    """One top-level key. It has its value, its text or both, and makes the other when asked."""

    __slots__ = ("_plain", "_text", "_value", "is_null", "key", "spelling")

    def __init__(self, key: str, text: bytes | msgspec.Raw | None, value: Any = _UNREAD):
        self.key, self.spelling = key if key.islower() and key.isascii() else fold(key), key
        self._text, self._value, self._plain = text, value, _UNREAD
        self.is_null = value is None if text is None else len(text) == 4 and bytes(text) == b"null"

    def text(self) -> bytes | msgspec.Raw:
        if self._text is None:
            try:
                self._text = msgspec.json.encode(self._value)
            except UnicodeEncodeError:  # a client may send a lone surrogate
                self._text = encode(self._value)
        return self._text

    def value(self) -> Any:
        if self._value is _UNREAD:
            self._value = self._read(self._text or self.text())
        return self._value

    def without_nulls(self) -> Any:
        if self._plain is _UNREAD:
            has_none = self._text is not None and not _NULL.search(self._text)
            self._plain = self.value() if has_none else _without_nulls(self.value())
        return self._plain

    def release(self) -> None:
        self.text()
        self._value = self._plain = _UNREAD

    def _read(self, text: bytes | msgspec.Raw) -> Any:
        # Only the slower decoder sees a key that a null repeats, which must not hide an option.
        if self.key in _BULKY or not _NULL.search(text):
            try:
                return _decode(text)
            except (ValueError, RecursionError):
                pass  # Go accepts more than msgspec does
        return _decode_as_go(bytes(text).decode(errors="replace"), 0)[0]


class JsonBody(Mapping[str, Any]):
    """The first JSON object of a body. Keys ignore case, the last wins, and null is no value.

    Each member is decoded when it is first asked for. Its value is shared, and must not be changed.
    """

    __slots__ = ("_by_key", "_members", "_origin", "_read")

    def __init__(self, members: list[_Member], origin: "JsonBody | None"):
        self._members = members
        self._origin = origin
        self._by_key = {each.key: each for each in members if not each.is_null}
        self._read: Callable[[_Member], Any] = _Member.without_nulls

    @staticmethod
    def parse(data: bytes) -> "JsonBody":
        if len(data) > MAX_VALUES and _has_too_many_values(data):
            raise ApiError(413, f"the request has over {MAX_VALUES:,} commas and brackets")
        return JsonBody(_split(data) or _split_odd(data), None)

    @staticmethod
    def of(fields: Mapping[str, Any], made_from: "JsonBody | None" = None) -> "JsonBody":
        return JsonBody([_Member(key, None, value) for key, value in fields.items()], made_from)

    def __getitem__(self, key: str) -> Any:
        return self._read(self._by_key[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key)

    def __len__(self) -> int:
        return len(self._by_key)

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def get(self, key: str, default: Any = None) -> Any:
        member = self._by_key.get(key)
        return default if member is None else self._read(member)

    @property
    def as_sent(self) -> "JsonBody":
        """With the nulls in nested values, for those who will pass them on."""
        view = JsonBody.__new__(JsonBody)
        view._members, view._origin, view._by_key = self._members, self._origin, self._by_key
        view._read = _Member.value
        return view

    @property
    def null_keys(self) -> list[str]:
        return [each.key for each in self._members if each.key not in self._by_key]

    @property
    def size(self) -> int:
        return sum(len(each.spelling) + len(each.text()) + 4 for each in self._members)

    def every(self, key: str) -> list[Any]:
        """All values given for a key, for checks that a repeated key must not slip past."""
        return [self._read(each) for each in self._members if each.key == key]

    def text(self, key: str) -> str:
        value = self.get(key, "")
        if not isinstance(value, str):
            raise ApiError(400, f"{key} must be a string")
        return value

    def overriding(self, changes: Mapping[str, object]) -> "JsonBody":
        """With some fields replaced, and all others as the client wrote them."""
        kept = [each for each in self._members if each.key not in changes]
        return JsonBody(kept + JsonBody.of(changes)._members, self)

    def encode(self) -> bytes:
        parts: list[bytes | msgspec.Raw] = []
        for each in self._members:
            parts += (b",", encode(each.spelling), b":", each.text())
        return b"".join([b"{", *parts[1:], b"}"])

    def release(self) -> None:
        """Frees the decoded values, which take twice the room of their text, or more."""
        for member in self._members:
            member.release()
        if self._origin is not None:
            self._origin.release()


def fold(key: str) -> str:
    """As Go matches keys. `casefold` goes further, and would read meßages as messages."""
    return key.lower().replace("\N{LATIN SMALL LETTER LONG S}", "s")


def _split(data: bytes) -> list[_Member] | None:
    """Without copying or decoding any value. None if the body is at all odd."""
    try:
        values = _decode_members(data)
    except (ValueError, RecursionError):
        return None
    _check_field_count(len(values))
    end = 0
    for key, value in values.items():  # a repeated key makes this walk lose its place
        found = _KEY.match(data, end)
        if not found or found[1] != key.encode() or not data.startswith(value, found.end()):
            return None
        end = found.end() + len(value)
    return [*map(_Member, values, values.values())] if _END.fullmatch(data, end) else None


def _split_odd(data: bytes) -> list[_Member]:
    """For repeated or escaped keys, bytes that are not UTF-8, and anything after the object."""
    if not (text := data.decode(errors="replace").lstrip(" \t\r\n")):
        raise ApiError(400, "missing request body")
    members: list[_Member] = []
    end = 0
    while (found := _ODD_KEY.match(text, end)) and found[1] == ("," if members else "{"):
        value, end = _decode_as_go(text, found.end())
        key = _decode_as_go(text, found.start(2))[0]
        members.append(_Member(key, text[found.end() : end].encode(), value))
        _check_field_count(len(members))
    if members and _ODD_END.match(text, end):
        return members
    if _decode_as_go(text, 0)[0] != {}:  # which names the mistake, if there is one
        raise ApiError(400, "the request must be a JSON object")
    return []


def _decode_as_go(text: str, start: int) -> tuple[Any, int]:
    try:
        return _AS_GO.raw_decode(text, start)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"the request is not valid JSON: {error}") from None


def _check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise ApiError(413, f"the request has over {MAX_FIELDS:,} top-level fields")


def _has_too_many_values(data: bytes) -> bool:
    """In slices, since `in` passes over an image far faster than `count` does."""
    slices = (data[start : start + _SLICE] for start in range(0, len(data), _SLICE))
    return sum(each.count(mark) for each in slices for mark in b",[{" if mark in each) > MAX_VALUES


def _without_nulls(value: Any) -> Any:
    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if item is not None}
        return [*map(strip, value)] if isinstance(value, list) else value

    try:
        return strip(value)
    except RecursionError:
        raise _too_deep() from None


def _too_deep() -> ApiError:
    return ApiError(400, "the request's JSON is nested too deeply")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A null leaves an earlier value in place."""
    return dict(pairs) | {key: value for key, value in pairs if value is not None}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_AS_GO = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_refuse_constant)
