"""The link of the chain that gives a request its alias's `options` and `keep_alive`."""

from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

from app.fleet.catalog import Catalog
from app.protocol.codecs.base import Fields, TextCodec
from app.protocol.codecs.native import NativeCodec
from app.protocol.requests import Request, read_request
from app.relay.call import Call, Link, Sink
from app.settings.schema import AliasSettings


class AliasDefaults(Link):
    def __init__(self, catalog: Catalog):
        self._catalog = catalog

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        request, route = call.request, call.request.route
        alias = self._catalog.alias_for(request)
        has_defaults = alias and (alias.options or alias.keep_alive is not None)
        if alias and has_defaults and not request.is_lookup and not request.uses_cloud:
            if route.is_native:
                fields = request.json()
                options = alias.options | NativeCodec.options(fields)
                request = _changed(request, {"options": options} | _keep_alive(alias, fields))
            elif route.answers_in_tokens:
                request = _applied_to_v1(request, alias)
            call = replace(call, request=request)
        return self.next.run(call, sink)


def _applied_to_v1(request: Request, alias: AliasSettings) -> Request:
    """What the dialect cannot say, such as `num_ctx`, is left to the backend's driver."""
    codec = request.route.codec
    assert issubclass(codec, TextCodec)
    asked = codec.options(request.json())
    lacking = {name: value for name, value in alias.options.items() if name not in asked}
    if changes := codec.option_fields(lacking):
        request = _changed(request, changes)
    unsaid = {k: v for k, v in lacking.items() if k not in codec.option_names.values()}
    if not unsaid and alias.keep_alive is None:
        return request
    return request.with_defaults({"options": unsaid} | _keep_alive(alias, {}))


def _keep_alive(alias: AliasSettings, fields: Fields) -> dict[str, Any]:
    is_due = alias.keep_alive is not None and "keep_alive" not in fields
    return {"keep_alive": alias.keep_alive} if is_due else {}


def _changed(request: Request, changes: Fields) -> Request:
    """The fingerprint stays, since a conversation may have marked it."""
    return read_request(request.overriding(changes), request.target, request.prompt)
