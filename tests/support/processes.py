"""Fixtures for tests that need Corral, or a backend, as a process."""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest

from simulator.processes import ROOT, CorralProcess, SimulatedFleet


def program(name):
    """The path of a program that the test cannot do without."""
    folders = [str(ROOT / ".tools" / "bin"), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs {name}")


async def run(*command, timeout=120, **variables):
    return await asyncio.to_thread(
        subprocess.run,
        [str(word) for word in command],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


async def run_corral(*arguments, **variables):
    return await run(sys.executable, "-m", "app", *arguments, **variables)


class Processes:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def own(self, process):
        self.started.append(process)
        return process

    async def corral(self, wait_for="/readyz", **settings):
        return self.own(await asyncio.to_thread(CorralProcess, self.folder, settings, wait_for))

    def simulated(self, *specs):
        return self.own(SimulatedFleet(specs))


@pytest.fixture
def processes(tmp_path):
    yield (processes := Processes(tmp_path))
    for process in processes.started:
        process.kill()
