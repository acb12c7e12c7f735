"""The link that makes a model's description give the context that Corral really serves."""

import re
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from app.fleet.catalog import Catalog
from app.protocol import routes
from app.protocol.replies import InvalidReply, ReportedError, read_line
from app.protocol.wire import encode
from app.relay.call import Call, Collector, Link, Sink

_NUM_CTX = re.compile(r"^num_ctx\b.*\n?", re.MULTILINE)


class Windows(Link):
    def __init__(self, catalog: Catalog):
        self._catalog = catalog

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        if call.request.route in (routes.SHOW, routes.OPENAI_MODEL):
            return self._describe(call, sink)
        return self.next.run(call, sink)

    async def _describe(self, call: Call, sink: Sink) -> None:
        await self.next.run(call, reply := Collector())
        if reply.status == 200 and (window := self._catalog.window(call.request.key or "")):
            with suppress(InvalidReply, ReportedError):
                shown = read_line(reply.body)
                is_native = call.request.route is routes.SHOW
                reply.body = encode(
                    shown | (_shown(shown, window) if is_native else listed(window))
                )
        await sink.reply(reply.status, reply.headers, reply.body)


def listed(window: int | None) -> dict[str, int]:
    """For `/v1/models`, under the two names that clients of other servers look for."""
    return {"context_length": window, "max_model_len": window} if window else {}


def _shown(shown: dict[str, Any], window: int) -> dict[str, Any]:
    """Continue reads `parameters`, and LlamaIndex `model_info`. Each then sends it as `num_ctx`."""
    facts = dict(shown.get("model_info") or {})
    name = f"{facts.get('general.architecture')}.context_length"
    if isinstance(trained := facts.get(name), int):
        window = min(window, trained)
    others = _NUM_CTX.sub("", str(shown.get("parameters") or "")).rstrip("\n")
    parameters = f"{others}\n{'num_ctx':30} {window}".lstrip("\n")
    return {"parameters": parameters, "model_info": facts | {name: window}}
