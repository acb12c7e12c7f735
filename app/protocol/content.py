"""Request bodies that are not plain JSON: compressed ones, and forms."""

import io
from contextlib import suppress
from typing import Any

import zstandard
from python_multipart import FormParser
from python_multipart.multipart import parse_options_header

from app.protocol.errors import ApiError

_MAX_DECOMPRESSED = 20 * 2**20  # Ollama's own limit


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
