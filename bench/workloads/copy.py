"""A model with a 2 GB layer, copied between two real Ollama servers."""

import hashlib
import json
import os
from pathlib import Path
from time import monotonic

from bench.balancers import tool
from bench.harness import Bench, scratch
from bench.traffic import client, post
from simulator.processes import CorralProcess
from simulator.real import LIBRARY, RealOllama

_SIZE = 2 * 10**9


def _enlarge(server: RealOllama) -> Path:
    """Pads the weights of its model, and returns their new file."""
    path, blobs = server.models / LIBRARY / "big" / "latest", server.models / "blobs"
    manifest = json.loads(path.read_text())
    (layer,) = (each for each in manifest["layers"] if each["mediaType"].endswith(".model"))
    weights: Path = blobs / layer["digest"].replace(":", "-")
    padding = os.urandom(2**24)
    with weights.open("ab+") as file:
        while file.tell() < _SIZE:
            file.write(padding)
        layer["size"] = file.tell()
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    layer["digest"] = f"sha256:{digest}"
    path.write_text(json.dumps(manifest, separators=(",", ":")))
    return weights.rename(blobs / f"sha256-{digest}")


async def run(bench: Bench) -> None:
    async with scratch() as (folder, stack):
        source, target, direct = (RealOllama(tool("ollama"), folder / name) for name in "abc")
        weights = _enlarge(source.stock(big="smol"))
        for server in (source, target, direct):
            stack.callback(server.start().kill)
        corral = CorralProcess(folder, {"backends": [source.url, target.url]})
        stack.callback(corral.kill)

        os.sync()
        async with client(direct.url) as session:
            path, began = f"/api/blobs/{weights.name.replace('-', ':')}", monotonic()
            await session.post(path, data=weights.open("rb"), raise_for_status=True)
            upload = monotonic() - began
        (direct.models / "blobs" / weights.name).unlink()
        os.sync()
        async with client(corral.url) as session:
            copy = (await post(session, "/corral/sync", {})).seconds
        size = (target.models / "blobs" / weights.name).stat().st_size / 1e6

        bench.report("copy", "a direct upload", size / upload, "MB/s")
        bench.report("copy", "corral sync", size / copy, "MB/s")
        bench.report("copy", "sync over a direct upload", upload / copy, "x", at_least=0.5)
        bench.report("copy", "peak memory", corral.peak_megabytes(), "MB", at_most=150)
