"""The link of the chain that gives a request its alias's `options` and `keep_alive`."""

from collections.abc import Awaitable
from dataclasses import replace

from app.fleet.catalog import Catalog
from app.protocol.codecs.base import Fields, TextCodec
from app.protocol.codecs.native import NativeCodec
from app.protocol.requests import Request, native_request, read_request
from app.protocol.routes import Kind
from app.relay.call import Call, Link, Sink
from app.relay.transcoding import TranscodingSink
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
                request = request.overriding(_with_defaults(request.json(), alias))
            elif route.kind is Kind.GENERATE and issubclass(route.codec, TextCodec):
                request, sink = _apply_to_v1(call, sink, route.codec, alias)
            # The fingerprint stays, since a conversation may have marked it.
            request = read_request(request, request.target, call.request.prompt)
            call = replace(call, request=request)
        return self.next.run(call, sink)


def _with_defaults(fields: Fields, alias: AliasSettings) -> dict[str, object]:
    changes: dict[str, object] = {"options": alias.options | NativeCodec.options(fields)}
    if alias.keep_alive is not None and "keep_alive" not in fields:
        changes["keep_alive"] = alias.keep_alive
    return changes


def _apply_to_v1(
    call: Call, sink: Sink, codec: type[TextCodec], alias: AliasSettings
) -> tuple[Request, Sink]:
    """These dialects cannot say `num_ctx` or `keep_alive`, so for those it is translated."""
    request, fields = call.request, call.request.json()
    asked = codec.options(fields)
    lacking = {name: value for name, value in alias.options.items() if name not in asked}
    changes = codec.option_fields(lacking)
    if alias.keep_alive is None and len(changes) == len(lacking):
        return request.overriding(changes) if changes else request, sink
    body = codec.native_request(fields)
    encoder = codec().answering(fields, alias.target, call.trace.context.id)
    native = native_request(body | _with_defaults(body, alias), request)
    return native, TranscodingSink(sink, encoder)
