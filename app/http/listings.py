"""The routes that Corral answers itself, for the whole fleet."""

from collections.abc import Mapping

from app.features.contexts import windows
from app.features.pipelines.pipelines import Pipelines
from app.fleet import listings
from app.fleet.catalog import Catalog
from app.fleet.monitor import Monitor
from app.http.exchange import TEXT, Exchange
from app.protocol.inventory import ModelInfo
from app.protocol.names import parse_name
from app.protocol.routes import Route
from app.scheduling.pool import BackendPool
from app.upstream.driver import INSTANCE


class Listings:
    def __init__(self, pool: BackendPool, monitor: Monitor, catalog: Catalog, pipelines: Pipelines):
        self._pipelines = pipelines
        self._pool = pool
        self._monitor = monitor
        self._catalog = catalog

    async def handle(self, exchange: Exchange, route: Route) -> None:
        exchange.extra_headers.append(INSTANCE)
        if route.path not in ("/", "/api/version"):  # clients probe these with no key
            exchange.caller.require_known()
        match route.path:
            case "/":
                await exchange.reply(200, [TEXT], b"Ollama is running")
            case "/api/status":
                cloud = {"disabled": not exchange.settings.allow_cloud, "source": "config"}
                await exchange.reply_json({"cloud": cloud})
            case "/api/version":
                if (version := listings.lowest_version(self._pool)) is None:
                    raise self._catalog.none_up(is_private=exchange.caller.is_unauthenticated)
                await exchange.reply_json({"version": version})
            case "/api/ps":
                await self._monitor.refresh_loaded()
                models = self._visible(exchange, listings.loaded(self._pool))
                await exchange.reply_json({"models": [*map(ModelInfo.as_native, models)]})
            case "/api/tags":
                models = await self._installed(exchange)
                await exchange.reply_json({"models": [*map(ModelInfo.as_native, models)]})
            case "/v1/models":
                models = await self._installed(exchange)
                window = self._catalog.window
                data = [
                    e.as_openai() | windows.listed(window(parse_name(e.name).key)) for e in models
                ]
                await exchange.reply_json({"object": "list", "data": data})

    async def _installed(self, exchange: Exchange) -> list[ModelInfo]:
        await self._monitor.refresh_installed()
        models = listings.installed(self._pool, exchange.settings)
        return self._visible(exchange, models | self._pipelines.listed())

    def _visible(self, exchange: Exchange, models: Mapping[str, ModelInfo]) -> list[ModelInfo]:
        # An empty list would say that there are no models, when there are no backends.
        if not self._pool.is_any_up:
            raise self._catalog.none_up()
        return [listed for key, listed in models.items() if exchange.caller.may_use(key)]
