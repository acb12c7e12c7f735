"""The routes that take a backend out of use, give it back, and wake it."""

import asyncio
from time import monotonic
from typing import Any

from fastapi import APIRouter, Depends, Request
from pydantic import Field

from app.fleet.monitor import Monitor
from app.fleet.power.pauses import Pauses
from app.fleet.power.waker import Waker
from app.http.admin import backend_named, period, read_body, require_admin
from app.protocol.errors import ApiError
from app.runtime.tasks import cancel_all
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend
from app.settings.fields import Section
from app.telemetry.logs import log

_LONGEST_PAUSE = 10 * 365 * 86400
_LOOK_EVERY, _SEEN_DOWN_WITHIN = 0.1, 20.0


class _PauseBody(Section):
    length: str | None = Field(default=None, alias="for")


async def _require_owner(name: str, request: Request) -> None:
    request.state.caller.require_owner(name)


def machine_routes(pool: BackendPool, monitor: Monitor, pauses: Pauses, waker: Waker) -> APIRouter:
    router = APIRouter(prefix="/corral/backends", tags=["Backends"])
    admins, owners = [Depends(require_admin)], [Depends(_require_owner)]

    async def set_draining(name: str, is_draining: bool) -> dict[str, Any]:
        unsaved = await pauses.drain(backend := backend_named(pool, name), is_draining)
        log.info("backend %s is %s", name, "draining" if is_draining else "no longer draining")
        state = {"name": name, "draining": is_draining, "in_flight": backend.in_flight}
        return state | _warning(unsaved)

    def pause_state(name: str, unsaved: str) -> dict[str, Any]:
        is_paused, until = pauses.of(backend_named(pool, name))
        return {"name": name, "paused": is_paused, "until": until} | _warning(unsaved)

    @router.post("/{name:path}/drain", dependencies=admins)
    async def drain(name: str) -> dict[str, Any]:
        """Send a backend no new requests. Those that it is running go on. Admins only."""
        return await set_draining(name, True)

    @router.post("/{name:path}/undrain", dependencies=admins)
    async def undrain(name: str) -> dict[str, Any]:
        """Send a drained backend requests again. Admins only."""
        return await set_draining(name, False)

    @router.post("/{name:path}/pause", dependencies=owners)
    async def pause(name: str, request: Request) -> dict[str, Any]:
        """Move a backend's answers elsewhere, and unload its models. Admins and its owners.

        The body may have `for`, such as 2h. Otherwise it lasts until a resume.
        """
        length = (await read_body(request, _PauseBody)).length
        seconds = None if length is None else min(period("for", length, "h"), _LONGEST_PAUSE)
        return pause_state(name, await pauses.pause(backend_named(pool, name), seconds))

    @router.post("/{name:path}/resume", dependencies=owners)
    async def resume(name: str) -> dict[str, Any]:
        """End a pause, even outside the backend's hours. Admins and its owners."""
        return pause_state(name, await pauses.resume(backend_named(pool, name)))

    @router.post("/{name:path}/wake", dependencies=owners)
    async def wake(name: str) -> dict[str, str]:
        """Start to wake a backend, if it is asleep. Admins and its owners."""
        backend = backend_named(pool, name)
        if not backend.settings.wake:
            raise ApiError(409, f"{name} has no `wake` in the settings")
        await _await_state(monitor, backend)
        if backend.is_asleep and backend.is_withdrawn:
            state, undo = ("paused", "resume") if backend.is_paused else ("drained", "undrain")
            raise ApiError(409, f"{name} is {state}, and so is never woken; {undo} it first")
        if backend.is_falling_asleep:
            raise ApiError(409, f"{name} is going to sleep; try again in a minute")
        if backend.is_asleep:
            waker.wake(backend, "a command")
        return {"name": name, "state": "down" if backend.is_asleep else "up"}

    return router


async def _await_state(monitor: Monitor, backend: Backend) -> None:
    """Until it answers or is seen to be down, since the probes are some seconds behind."""
    await monitor.settle()  # it may only just have been added
    listing = asyncio.create_task(monitor.await_installed(backend))
    deadline = monotonic() + _SEEN_DOWN_WITHIN
    try:
        while backend.health.is_reachable and monotonic() < deadline:
            await asyncio.sleep(_LOOK_EVERY)
            if listing.done() and listing.result():
                return
    finally:
        await cancel_all([listing])


def _warning(unsaved: str) -> dict[str, str]:
    return {"warning": f"it holds now, but a restart would undo it. {unsaved}"} if unsaved else {}
