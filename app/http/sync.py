"""The route that gives backends the models that they lack."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BeforeValidator, Field

from app.features.sync.jobs import SyncJobs
from app.features.sync.syncer import Syncer, Wishes
from app.fleet.progress import Line
from app.http.admin import backend_named, read_body, require_admin
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import ApiError
from app.protocol.frames import NDJSON
from app.protocol.names import parse_name
from app.scheduling.pool import BackendPool
from app.settings.fields import Model, Section, as_list


class _Body(Section):
    models: Annotated[tuple[Model, ...], BeforeValidator(as_list)] = ()
    to: tuple[str, ...] = ()
    source: str | None = Field(default=None, alias="from")
    dry_run: bool = False
    background: bool = False


def sync_routes(syncer: Syncer, jobs: SyncJobs, pool: BackendPool) -> APIRouter:
    router = APIRouter(
        prefix="/corral", tags=["Maintenance"], dependencies=[Depends(require_admin)]
    )

    @router.post("/sync")
    async def sync(request: Request) -> Response:
        """Copy models to the backends that lack them, with a pull's progress. Admins only.

        The body may have `models`, `to` (both lists), `from` and `dry_run`. With `background`
        it answers at once, and status shows the progress.
        """
        body = await read_body(request, _Body)
        models = sorted({parse_name(name).key for name in body.models})
        for model in models or pool.holders:
            request.state.caller.require_model(model)
        targets = [backend_named(pool, name) for name in dict.fromkeys(body.to or pool.backends)]
        source = backend_named(pool, body.source) if body.source else None
        wishes = Wishes(models, targets, source, body.dry_run)
        if body.background and not body.dry_run:
            return JSONResponse({"id": jobs.begin(wishes)}, 202)
        return StreamingResponse(_progress(syncer, wishes), media_type=NDJSON)

    return router


async def _progress(syncer: Syncer, wishes: Wishes) -> AsyncIterator[bytes]:
    """The work has a task of its own: Starlette would cut its clean-up short at a hang-up."""
    lines: asyncio.Queue[Line] = asyncio.Queue()

    async def report(new: list[Line]) -> None:
        for line in new:
            if "digest" not in line or lines.empty():  # a slow reader misses some progress
                lines.put_nowait(line)

    async def run() -> None:
        last = {"error": "Corral failed; its log has the details"}
        try:
            await syncer.sync(wishes, report)
            last = {"status": "success"}
        except ApiError as error:
            last = {"error": str(error)}
        finally:
            lines.put_nowait(last)

    working = asyncio.create_task(run())
    try:
        while not (working.done() and lines.empty()):
            yield NativeCodec.frame(await lines.get())
        working.result()
    finally:
        working.cancel()
