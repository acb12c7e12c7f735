"""`make demo`: Corral in front of three simulated machines, with some traffic to watch."""

import asyncio
import errno
import json
import os
import random
import signal
import socket
import sys
from contextlib import suppress

import aiohttp

from app.settings.addresses import parse_listen
from simulator.server import SimulatedOllama
from simulator.spec import Spec

_SMALL, _LARGE = "simulated-small", "simulated-large"
_MACHINES = {
    "simulated-gpu": Spec([_SMALL, _LARGE], slots=4, tokens_per_second=60, load_seconds=1),
    "simulated-desktop": Spec([_SMALL, _LARGE], tokens_per_second=35, load_seconds=2),
    "simulated-laptop": Spec([_SMALL, "simulated-embed"], tokens_per_second=15, load_seconds=2),
}
_TRAFFIC_MINUTES = 30


async def main() -> int:
    backends = []
    for name, spec in _MACHINES.items():
        spec.answer_tokens = 80
        await (server := SimulatedOllama(spec)).start()
        backends.append({"name": name, "url": server.url})
    listen = os.environ.get("CORRAL_LISTEN", "127.0.0.1:11435")
    if _is_taken(listen):
        print(f"{listen} is in use. Try: make demo CORRAL_LISTEN=127.0.0.1:11436", file=sys.stderr)
        return 2
    variables = {"CORRAL_BACKENDS": json.dumps(backends), "CORRAL_LOG__LEVEL": "warning"}
    corral = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "app", "serve", "--listen", listen, "--config", os.devnull),
        env=os.environ | variables,
        start_new_session=True,
    )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, corral.terminate)
    show = asyncio.create_task(_show_off(f"http://{listen.replace('0.0.0.0', '127.0.0.1')}"))
    status = await corral.wait()
    show.cancel()
    await asyncio.gather(show, return_exceptions=True)
    return status


def _is_taken(listen: str) -> bool:
    address = parse_listen(listen)
    try:
        socket.create_server((address.host, address.port)).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


async def _show_off(url: str) -> None:
    async with aiohttp.ClientSession(url) as session, asyncio.TaskGroup() as chats:
        while not await _serves_the_demo(session):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        print(
            "Corral is in front of three SIMULATED backends, whose answers are made up. Try:\n\n"
            f"""  curl {url}/api/generate -d '{{"model": "{_SMALL}", "prompt": "Hello"}}'\n\n"""
            f"Watch the fleet at {url}/corral/ and stop with Ctrl-C.",
            flush=True,
        )
        for _ in range(_TRAFFIC_MINUTES * 60 * 2):
            await asyncio.sleep(random.expovariate(2))
            chats.create_task(_chat(session))


async def _serves_the_demo(session: aiohttp.ClientSession) -> bool:
    """Another Corral may have the port, and its real backends must not get this traffic."""
    with suppress(aiohttp.ClientError):
        async with session.get("/api/tags") as response:
            return _SMALL in await response.text()
    return False


async def _chat(session: aiohttp.ClientSession) -> None:
    body = {
        "model": random.choice([_SMALL, _SMALL, _LARGE]),
        "messages": [{"role": "user", "content": f"Question {random.random()}"}],
        "options": {"num_predict": random.randint(20, 80)},
    }
    with suppress(aiohttp.ClientError):
        async with session.post("/api/chat", json=body) as response:
            await response.read()


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
