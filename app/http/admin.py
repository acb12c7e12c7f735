"""Corral's own routes: health, metrics, status and maintenance."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from app import __version__
from app.access.callers import Caller
from app.fleet.catalog import Catalog
from app.http.gauges import StatusCollector
from app.http.status import Status
from app.protocol.bodies import JsonBody
from app.protocol.errors import ApiError
from app.scheduling.pool import BackendPool
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend
from app.settings.units import parse_duration
from app.telemetry.metrics import Metrics
from app.telemetry.reporter import Reporter

Body = TypeVar("Body", bound=BaseModel)
_MAX_BODY = 2**16
_PAGE = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


async def _known(request: Request) -> Caller:
    caller: Caller = request.state.caller
    caller.require_known()
    return caller


async def require_admin(request: Request) -> None:
    request.state.caller.require_admin()


async def read_json(request: Request) -> dict[str, Any]:
    """Whatever the content type, as Ollama reads a body. An empty one is an empty object."""
    body = bytearray()
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY:
            raise ApiError(413, f"the request is larger than {_MAX_BODY:,} bytes")
    fields = JsonBody.parse(bytes(body or b"{}"))
    return dict.fromkeys(fields.null_keys) | {**fields.as_sent}


async def read_body(request: Request, model: type[Body]) -> Body:
    try:
        return model.model_validate(await read_json(request))
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise ApiError(400, f"{first['loc'][0]}: {first['msg']}") from None


def period(name: str, text: str, usual_unit: str = "d") -> float:
    """In seconds. It must have a unit, since 7 for 7d would be a costly mistake."""
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise ApiError(400, f"{name}: {error}") from None
    if not text.strip()[-1].isalpha():
        raise ApiError(400, f"{name} needs a unit, as in {text.strip()}{usual_unit}")
    return seconds


def backend_named(pool: BackendPool, name: str) -> Backend:
    if name not in pool.backends:
        raise ApiError(404, f"no backend is named {name!r}; there are {', '.join(pool.backends)}")
    return pool.backends[name]


KnownCaller = Annotated[Caller, Depends(_known)]


def admin_app(*routers: APIRouter) -> FastAPI:
    app = FastAPI(title="Corral", version=__version__, openapi_url=None, redirect_slashes=False)
    for router in (*routers, _page_routes(app)):
        app.include_router(router)
    for kind in (ApiError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    return app


def monitoring_routes(
    scheduler: Scheduler, catalog: Catalog, status: Status, metrics: Metrics, reporter: Reporter
) -> APIRouter:
    router = APIRouter(tags=["Watching"])
    metrics.registry.register(StatusCollector(status.whole))

    @router.api_route("/healthz", methods=["HEAD"], include_in_schema=False)
    @router.get("/healthz")
    async def alive() -> dict[str, str]:
        """The process is alive. Open to all."""
        return {"status": "ok"}

    @router.api_route("/readyz", methods=["HEAD"], include_in_schema=False)
    @router.get("/readyz")
    async def ready(request: Request) -> dict[str, str]:
        """A backend is up, and Corral can take work; otherwise 503. Open to all."""
        if request.state.is_stopping:
            raise ApiError(503, "Corral is stopping")
        request.state.caller.require_keys_read()
        if not scheduler.pool.is_any_up:
            raise catalog.none_up(is_private=request.state.caller.is_unauthenticated)
        return {"status": "ready"}

    @router.get("/metrics")
    async def prometheus_metrics(_: KnownCaller) -> Response:
        """Metrics in Prometheus's text format."""
        # Read here, where nothing changes meanwhile. Rendering is slow, and would stall streams.
        reporter.flush()
        snapshot = metrics.snapshot()
        text = await asyncio.to_thread(generate_latest, snapshot)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/corral/status")
    async def fleet_status(caller: KnownCaller, request: Request) -> Response:
        """Backends, their models, the queue, and the caller's recent requests and failures."""
        return JSONResponse(status.for_caller(caller) | {"stopping": request.state.is_stopping})

    return router


def maintenance_routes(
    reload: Callable[[], Awaitable[dict[str, list[str]]]], restart: Callable[[], Awaitable[int]]
) -> APIRouter:
    router = APIRouter(
        prefix="/corral", tags=["Maintenance"], dependencies=[Depends(require_admin)]
    )

    @router.post("/restart")
    async def hand_over() -> dict[str, Any]:
        """Start the installed version on the same socket, and refuse nobody. Admins only."""
        return {"status": "restarted", "pid": await restart()}

    @router.post("/reload")
    async def reload_settings() -> dict[str, Any]:
        """Read the settings again. Bad ones get 400, and the old ones stay. Admins only."""
        return {"status": "reloaded", **await reload()}

    return router


def _page_routes(app: FastAPI) -> APIRouter:
    router = APIRouter(prefix="/corral", include_in_schema=False)
    # Read once: StaticFiles leaks a file when it is cancelled, and an upgrade replaces these.
    files = {each.name: each.read_bytes() for each in _PAGE.glob("*.*")}

    @router.get("")
    async def to_page() -> Response:
        return RedirectResponse("corral/", 301)

    @router.get("/openapi.json")
    async def openapi() -> Response:
        return JSONResponse(app.openapi())

    @router.get("/")
    @router.get("/docs")
    @router.get("/{name}.css")
    @router.get("/{name}.js")
    async def page_file(request: Request) -> Response:
        name = request.url.path.rpartition("/")[2]
        file = {"": "index.html", "docs": "docs.html"}.get(name, name)
        if file not in files:
            raise ApiError(404, "not found")
        return Response(files[file], 200, _PAGE_HEADERS, _MEDIA_TYPES[Path(file).suffix])

    return router


async def _error_response(_: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        headers = dict(error.headers or {})
        error = ApiError(error.status_code, error.detail.lower())
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = ApiError(400, f"{first['loc'][-1]}: {first['msg']}")
    assert isinstance(error, ApiError)
    return JSONResponse({"error": str(error)}, error.status, headers | error.headers)
