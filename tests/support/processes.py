"""Fixtures for tests that need Corral, or a backend, as a process."""

import asyncio
import importlib
import os
import subprocess
import sys

import pytest

from simulator.processes import ROOT, CorralProcess, find_program


def skip_if_quick():
    if os.environ.get("QUICK"):
        pytest.skip("`make quick` uses no other program")


def program(*names):
    """The path of a program that the test cannot do without, under any of its names."""
    skip_if_quick()
    return find_program(*names) or pytest.skip(f"needs {' or '.join(names)}")


@pytest.fixture(scope="session")
def anthropic():
    """A real client, which takes two seconds to import."""
    skip_if_quick()
    return importlib.import_module("anthropic")


def run(*command, timeout=120, **variables):
    """Not async itself, since a skip inside a task would not reach the test."""
    skip_if_quick()
    return asyncio.to_thread(
        subprocess.run,
        [str(word) for word in command],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_corral(*arguments, **variables):
    return run(sys.executable, "-m", "app", *arguments, **variables)


class Processes:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def own(self, process):
        self.started.append(process)
        return process

    async def corral(self, wait_for="/readyz", wrapper=(), **settings):
        starting = asyncio.to_thread(CorralProcess, self.folder, settings, wait_for, wrapper)
        return self.own(await starting)


@pytest.fixture
def processes(tmp_path):
    skip_if_quick()
    yield (processes := Processes(tmp_path))
    for process in processes.started:
        process.kill()
