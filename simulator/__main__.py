"""Serves the JSON list of specs on standard input's first line, and prints their URLs."""

import asyncio
import json
import sys

import uvloop

from simulator.server import SimulatedOllama
from simulator.spec import Spec


async def main() -> None:
    servers = [SimulatedOllama(Spec(**fields)) for fields in json.loads(sys.stdin.readline())]
    for server in servers:
        await server.start()
    print(json.dumps([server.url for server in servers]), flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it never outlives whoever started it


uvloop.run(main())
