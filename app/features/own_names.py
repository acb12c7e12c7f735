"""The link that lets a client of another kind of server keep the model name that it used."""

from collections.abc import Awaitable
from contextlib import suppress

from app.fleet.catalog import Catalog
from app.protocol.names import parse_name
from app.protocol.routes import Kind, Route
from app.relay.call import Call, Link, Sink
from app.scheduling.state import Runner
from app.settings import SettingsRef


class OwnNames(Link):
    """That may be a file's path, a name that `rename` has replaced, or no name at all."""

    def __init__(self, catalog: Catalog, settings: SettingsRef):
        self._catalog = catalog
        self._settings = settings

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        request = call.request
        if self._catalog.pool.has_other_kinds and request.has_json:
            given = request.json().get("model", "")
            if not self._is_known(given) and len(meant := self._could_mean(given, call)) == 1:
                call.request = request.overriding({"model": meant.pop()})
        return self.next.run(call, sink)

    def _is_known(self, given: object) -> bool:
        settings = self._settings.current
        with suppress(ValueError):
            key = parse_name(str(given)).key
            is_invented = key in settings.aliases_by_key or key in settings.pipelines_by_key
            return is_invented or self._catalog.knows(key)
        return False

    def _could_mean(self, given: object, call: Call) -> set[str]:
        route, backends = call.request.route, self._catalog.pool.backends.values()
        if not given and (call.conversation or route.path.startswith("/api/")):
            return set()
        others = (e for e in backends if not e.server.is_ollama and call.backend in (None, e.name))
        return {
            runner.info.name
            for backend in others
            for runner in backend.runners.values()
            if (runner.info.served_as == given if given else _serves(runner, route))
        }


def _serves(runner: Runner, route: Route) -> bool:
    purpose = "embedding" if route.kind is Kind.EMBED else "completion"
    return ("rerank" if route.reranks else purpose) in runner.info.capabilities
