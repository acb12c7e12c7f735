"""The route that gives the page each client's set-up."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from app.features.setups import SET_UPS, Target
from app.fleet import listings
from app.fleet.catalog import Catalog
from app.http.admin import KnownCaller
from app.protocol.errors import ApiError
from app.protocol.inventory import ModelInfo
from app.settings import SettingsRef

_KEY = "YOUR-CORRAL-KEY"
"""The page puts the real one in its place, and so never has to send it."""


def setup_routes(catalog: Catalog, settings: SettingsRef) -> APIRouter:
    router = APIRouter(prefix="/corral", tags=["Keys"])

    @router.get("/setups")
    async def setups(
        caller: KnownCaller, url: Annotated[str, Query(max_length=2000)]
    ) -> dict[str, Any]:
        """What `corral connect` prints, for each client. `url` is how clients reach Corral."""
        windows = {
            info.name: window
            for key, info in listings.installed(catalog.pool, settings.current).items()
            if caller.may_use(key) and _may_chat(info) and (window := catalog.window(key))
        }
        if not windows:
            raise ApiError(409, "no model's context is known yet; run `corral connect CLIENT`")
        model = max(windows, key=windows.__getitem__)
        target = Target(url, model, windows[model], _KEY)
        texts = {name: {"text": e.text(target), "usage": e.usage} for name, e in SET_UPS.items()}
        return {"key": _KEY, "setups": texts}

    return router


def _may_chat(info: ModelInfo) -> bool:
    """Before 0.30, Ollama lists no capabilities."""
    looks_like_vectors = "embed" in info.name or "bert" in str(info.details.get("family"))
    return "completion" in info.capabilities or not (info.capabilities or looks_like_vectors)
