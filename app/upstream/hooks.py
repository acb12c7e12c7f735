"""Runs the hooks that wake a machine or put it to sleep."""

import asyncio
import os
import signal
from contextlib import suppress
from subprocess import DEVNULL

import aiohttp

from app.settings.hooks import Hook, WakeSettings

TIMEOUT = 30.0


async def run_hook(hook: Hook) -> str:
    """Returns how it failed, if it did, in words that hold none of the hook's secrets."""
    try:
        async with asyncio.timeout(TIMEOUT):
            if isinstance(hook, WakeSettings) and hook.mac:
                from wakeonlan import wake

                await asyncio.to_thread(
                    wake, hook.mac, host=hook.address.host, port=hook.address.port
                )
                return ""
            return await (_post(hook.url) if hook.url else _run(hook.command))
    except TimeoutError:
        return f"took over {TIMEOUT:g}s"
    except OSError as error:
        return f"failed ({error.strerror or 'no connection'})"
    except aiohttp.ClientError:
        return "got no HTTP reply"


async def _post(url: str) -> str:
    async with aiohttp.request("POST", url, allow_redirects=False) as response:
        return "" if response.status < 300 else f"got status {response.status}"


async def _run(command: tuple[str, ...]) -> str:
    """What it says on standard error goes to Corral's log."""
    process = await asyncio.create_subprocess_exec(
        *command, stdin=DEVNULL, stdout=DEVNULL, start_new_session=True
    )
    try:
        status = await process.wait()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
        await process.wait()
        raise
    return f"exited with status {status}" if status else ""
