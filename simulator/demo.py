"""`make demo`: Corral in front of three simulated machines, with some traffic to watch."""

import asyncio
import errno
import json
import os
import random
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp

from app.settings.addresses import parse_listen
from simulator.past import DESKTOP, EMBED, GPU, LAPTOP, LARGE, SMALL, store_a_day
from simulator.server import SimulatedOllama
from simulator.spec import Spec

_MACHINES = {
    GPU: Spec([SMALL, LARGE, EMBED], slots=4, tokens_per_second=60, load_seconds=1),
    DESKTOP: Spec([SMALL, LARGE, EMBED], tokens_per_second=35, load_seconds=2),
    LAPTOP: Spec([SMALL, EMBED], tokens_per_second=15, load_seconds=2),
}
_CLIENTS = [
    {"name": "you", "networks": ["127.0.0.1", "::1"], "admin": True},
    {"name": "visitor", "networks": ["0.0.0.0/0", "::/0"]},
    {
        "name": "chat-app",
        "key": "chat-app",
        "user_header": "X-User",
        "per_user": {"tokens_per_day": 50_000},
    },
    {"name": "indexer", "key": "indexer", "priority": "low", "tokens_per_day": 100_000},
]
_TRAFFIC_MINUTES = 30


async def main(data_folder: str) -> int:
    backends = []
    for name, spec in _MACHINES.items():
        spec.answer_tokens, spec.prompt_tokens_per_second = 80, 20 * spec.tokens_per_second
        await (server := SimulatedOllama(spec)).start()
        backends.append({"name": name, "url": server.url})
    listen = os.environ.get("CORRAL_LISTEN", "127.0.0.1:11435")
    if _is_taken(listen):
        print(f"{listen} is in use. Try: make demo CORRAL_LISTEN=127.0.0.1:11436", file=sys.stderr)
        return 2
    await store_a_day(Path(data_folder, "state.db"), time.time())
    variables = {
        "CORRAL_BACKENDS": json.dumps(backends),
        "CORRAL_CLIENTS": json.dumps(_CLIENTS),
        "CORRAL_LOG__LEVEL": "warning",
        # Made-up usage and keys must not mix with those of a real Corral on this machine.
        "XDG_DATA_HOME": data_folder,
        "CORRAL_STATE__PATH": f"{data_folder}/state.db",
        "CORRAL_CONVERSATIONS__PATH": f"{data_folder}/conversations.db",
    }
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
    async with aiohttp.ClientSession(url) as session, asyncio.TaskGroup() as requests:
        while not await _serves_the_demo(session):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await _post(session, "/corral/keys", {"name": "notebook", "expires": "90d"})
        await _chat(session, "simulated-missing")  # a failure for the page to explain
        print(
            "Corral is in front of three SIMULATED backends. Their answers, and the last day's"
            " history, are made up. Try:\n\n"
            f"""  curl {url}/api/generate -d '{{"model": "{SMALL}", "prompt": "Hello"}}'\n\n"""
            f"Watch the fleet at {url}/corral/ and stop with Ctrl-C.",
            flush=True,
        )
        for _ in range(_TRAFFIC_MINUTES * 60 * 2):
            await asyncio.sleep(random.expovariate(2))
            model = random.choices([SMALL, LARGE, EMBED], [12, 6, 1])[0]
            requests.create_task(_embed(session) if model == EMBED else _chat(session, model))


async def _serves_the_demo(session: aiohttp.ClientSession) -> bool:
    """Another Corral may have the port, and its real backends must not get this traffic."""
    with suppress(aiohttp.ClientError):
        async with session.get("/api/tags") as response:
            return SMALL in await response.text()
    return False


async def _chat(session: aiohttp.ClientSession, model: str) -> None:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": f"Question {random.random()}"}],
        "options": {"num_predict": random.randint(20, 80)},
    }
    user = f"user-{random.choice([1, 1, 1, 2, 2, 3])}"
    await _post(session, "/api/chat", body, {"X-Api-Key": "chat-app", "X-User": user})


async def _embed(session: aiohttp.ClientSession) -> None:
    body = {"model": EMBED, "input": [f"Passage number {n}" for n in range(100)]}
    await _post(session, "/api/embed", body, {"X-Api-Key": "indexer"})


async def _post(
    session: aiohttp.ClientSession, path: str, body: object, headers: dict[str, str] | None = None
) -> None:
    with suppress(aiohttp.ClientError):
        async with session.post(path, json=body, headers=headers) as response:
            await response.read()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="corral-demo-") as folder:
        sys.exit(asyncio.run(main(folder)))
