"""The route that says which build gives an embedding model's vectors."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from pydantic import Field

from app.fleet.pins import Pins
from app.http.admin import backend_named, read_body, require_admin
from app.protocol.errors import ApiError
from app.protocol.names import parse_name
from app.scheduling.pool import BackendPool
from app.settings.fields import Model, Section


class _Body(Section):
    model: Model
    backends: Annotated[tuple[str, ...], Field(min_length=1)]


def pin_routes(pins: Pins, pool: BackendPool) -> APIRouter:
    router = APIRouter(
        prefix="/corral", tags=["Maintenance"], dependencies=[Depends(require_admin)]
    )

    @router.post("/pin")
    async def pin(request: Request) -> dict[str, Any]:
        """Take a `model`'s vectors from the builds on these `backends`. Admins only."""
        body = await read_body(request, _Body)
        request.state.caller.require_model(model := parse_name(body.model).key)
        backends = [backend_named(pool, name) for name in body.backends]
        for backend in (each for each in backends if model not in each.runners):
            raise ApiError(404, f"model '{body.model}' not found on {backend.name}")
        await pins.move(model, runners := [each.runners[model] for each in backends])
        builds = {each.build for each in runners}
        holders = pool.holders.get(model, ())
        return {"model": model, "backends": [e.backend.name for e in holders if e.build in builds]}

    return router
