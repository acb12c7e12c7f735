"""Serves simulated Ollama servers on loopback, and prints their URLs."""

import argparse
import asyncio
import json
import sys
from contextlib import suppress
from dataclasses import fields

import uvloop

from simulator.server import SimulatedOllama
from simulator.spec import Spec

_EPILOG = f"""\
A spec may have: {", ".join(each.name for each in fields(Spec))}. simulator/spec.py explains them.
For Corral in front of such a fleet, with some traffic, run `make demo`."""


async def serve(specs: list[Spec], ends_with_input: bool) -> None:
    servers = [*map(SimulatedOllama, specs)]
    for server in servers:
        await server.start()
    print(json.dumps([server.url for server in servers]), flush=True)
    await (asyncio.to_thread(sys.stdin.read) if ends_with_input else asyncio.Event().wait())


parser = argparse.ArgumentParser(prog="python -m simulator", description=__doc__, epilog=_EPILOG)
parser.add_argument(
    "specs",
    nargs="?",
    help="""a JSON list with one for each server, such as '[{"port": 11501, "slots": 2}, {}]'."""
    " Without it, that is the first line of standard input, and the servers end when that does",
)
given = parser.parse_args().specs
if given is None and sys.stdin.isatty():
    parser.error("give a list of specs, such as '[{}]'; see --help")
try:
    specs = [Spec(**each) for each in json.loads(given or sys.stdin.readline())]
except (ValueError, TypeError) as error:
    parser.error(f"the specs cannot be read: {error}")
with suppress(KeyboardInterrupt):
    uvloop.run(serve(specs, ends_with_input=given is None))
