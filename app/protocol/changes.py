"""Requests that pull, create, copy or delete a model."""

from typing import NamedTuple

from app.protocol.bodies import JsonBody
from app.protocol.errors import ApiError
from app.protocol.names import is_cloud, parse_name
from app.protocol.wire import encode


class Change(NamedTuple):
    path: str
    body: bytes
    model: str
    """The key of the model that changes."""
    source: str | None
    """The key of the model that a backend must already have."""
    streams: bool
    uses_cloud: bool

    @property
    def is_delete(self) -> bool:
        return self.path == "/api/delete"

    @property
    def reports_progress(self) -> bool:
        return self.path in ("/api/pull", "/api/create", "/api/push")


def own_change(path: str, **fields: object) -> Change:
    """One that Corral makes itself."""
    return read_change(path, encode(fields))


def read_change(path: str, body: bytes) -> Change:
    json = JsonBody.parse(body)
    model = json.text("model") or json.text("name")
    source = {"/api/create": json.text("from"), "/api/delete": model}.get(path, "")
    if path == "/api/copy":
        model, source = json.text("destination"), json.text("source")
        if not model or not source:
            raise ApiError(400, "source and destination are required")
    elif not model:
        raise ApiError(400, "model is required")
    try:
        keys = parse_name(model).key, parse_name(source).key if source else None
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    names_cloud = is_cloud(model) or is_cloud(source) or bool(json.get("remote_host"))
    streams = json.get("stream") is not False
    return Change(path, body, *keys, streams, uses_cloud=names_cloud and path != "/api/delete")
