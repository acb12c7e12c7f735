"""`corral batch` on the burst's fleet, and its memory on long tables."""

import asyncio
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from bench.balancers import DEFAULT_CORRAL
from bench.harness import Bench, in_front, scratch
from bench.workloads.burst import FLEET, limit
from simulator.processes import ROOT
from simulator.spec import Spec

_TOKENS = 60


async def _run_batch(folder: Path, rows: int, where: Sequence[str]) -> tuple[float, float]:
    """The seconds from the first row to the last, as it reports them, and its peak megabytes."""
    source = folder / f"{len(os.listdir(folder))}.csv"  # noqa: PTH208
    source.write_text(
        "id,text\n" + "".join(f"{n},Review number {n} {'.' * 200}\n" for n in range(rows))
    )
    command = [
        sys.executable,
        "-m",
        "app",
        "batch",
        str(source),
        "--model",
        "m",
        "--column",
        "text",
    ]
    command += ["--output", f"{source}.csv", "--option", f"num_predict={_TOKENS}", *where]
    batch = await asyncio.create_subprocess_exec(
        *command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    finishing, process, peak = (
        asyncio.create_task(batch.communicate()),
        psutil.Process(batch.pid),
        0,
    )
    while not finishing.done():
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        await asyncio.sleep(0.1)
    seconds = re.search(rb"in ([0-9.]+)s", finishing.result()[0])
    if batch.returncode or not seconds:
        raise RuntimeError(f"the batch failed: {finishing.result()[0]!r}")
    return float(seconds[1]), peak / 1e6


async def run(bench: Bench) -> None:
    async with scratch() as (folder, _):
        for subject in ("through a running Corral", "with --backend"):
            async with in_front(DEFAULT_CORRAL, FLEET) as corral:
                own = [word for url in corral.backends for word in ("--backend", url)]
                seconds = (
                    await _run_batch(folder, 500, own if "--" in subject else ["--url", corral.url])
                )[0]
            bench.report(
                "batch", subject, seconds / limit(FLEET, 500 * _TOKENS), "x the limit", 1.10
            )

        peaks = []
        async with in_front(DEFAULT_CORRAL, [Spec(slots=4)] * 2) as corral:
            own = [word for url in corral.backends for word in ("--backend", url)]
            for rows in (10_000, 100_000):
                peaks.append((await _run_batch(folder, rows, own))[1])
                bench.report("batch, memory", f"{rows:,} rows", peaks[-1], "MB at most")
        bench.report("batch, memory", "100,000 over 10,000", peaks[1] / peaks[0], "x", at_most=1.1)
