"""The home-automation server at which machines are woken and put to sleep."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from time import monotonic

from aiohttp import web

from simulation.history import History
from simulation.machines import Machine
from simulation.setup import HOOKS


@asynccontextmanager
async def serving_hooks(machines: Mapping[str, Machine], history: History) -> AsyncIterator[None]:
    async def handle(request: web.BaseRequest) -> web.Response:
        _, name, hook = request.path.split("/")
        history.hooks.append((monotonic(), name, hook))
        switching.create_task(machines[name].wake() if hook == "wake" else machines[name].sleep())
        return web.Response()

    runner = web.ServerRunner(web.Server(handle, access_log=None), shutdown_timeout=0.01)
    async with asyncio.TaskGroup() as switching:
        await runner.setup()
        await web.TCPSite(runner, *HOOKS).start()
        yield
        await runner.cleanup()
