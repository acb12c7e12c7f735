"""The routes that Corral answers itself, for the whole fleet."""

from collections.abc import Mapping
from typing import Any

from app.api.exchange import TEXT, Exchange
from app.fleet import listings
from app.fleet.catalog import Catalog
from app.fleet.monitor import Monitor
from app.fleet.watch import INSTANCE, INSTANCE_HEADER
from app.ollama.inventory import Listed
from app.ollama.names import namespace_of
from app.ollama.routes import Route
from app.scheduling.roster import Roster

_SHORT_DIGEST = 12
"""`ollama list` panics on anything shorter."""


class Listings:
    def __init__(self, roster: Roster, monitor: Monitor, catalog: Catalog):
        self._roster = roster
        self._monitor = monitor
        self._catalog = catalog

    async def handle(self, exchange: Exchange, route: Route) -> None:
        exchange.extra_headers.append((INSTANCE_HEADER.encode(), INSTANCE.encode()))
        exchange.caller.require_known()
        match route.path:
            case "/":
                await exchange.reply(200, [TEXT], b"Ollama is running")
            case "/api/status":
                cloud = {"disabled": not exchange.settings.allow_cloud, "source": "config"}
                await exchange.reply_json({"cloud": cloud})
            case "/api/version":
                if (version := listings.lowest_version(self._roster)) is None:
                    raise self._catalog.none_up()
                await exchange.reply_json({"version": version})
            case "/api/ps":
                await self._monitor.refresh_loaded()
                models = self._visible(exchange, listings.loaded(self._roster))
                await exchange.reply_json({"models": [*map(_native_entry, models)]})
            case "/api/tags":
                models = await self._installed(exchange)
                await exchange.reply_json({"models": [*map(_native_entry, models)]})
            case "/v1/models":
                models = await self._installed(exchange)
                await exchange.reply_json({"object": "list", "data": [*map(openai_entry, models)]})

    async def _installed(self, exchange: Exchange) -> list[Listed]:
        await self._monitor.refresh_installed()
        return self._visible(exchange, listings.installed(self._roster, exchange.settings))

    def _visible(self, exchange: Exchange, models: Mapping[str, Listed]) -> list[Listed]:
        # An empty list would say that there are no models, when there are no backends.
        if not self._roster.is_any_up:
            raise self._catalog.none_up()
        return [listed for key, listed in models.items() if exchange.caller.may_use(key)]


def _native_entry(listed: Listed) -> dict[str, Any]:
    return listed.entry | {"digest": listed.digest.ljust(_SHORT_DIGEST, "0")}


def openai_entry(listed: Listed) -> dict[str, Any]:
    owner = namespace_of(listed.name)
    return {"id": listed.name, "object": "model", "created": int(listed.stamp), "owned_by": owner}
