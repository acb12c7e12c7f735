"""Fixed seeds of the whole-proxy simulation. `make simulate` runs many more."""

import re
import sys

import pytest

from app.fleet.pins import Pins
from app.protocol import overflow
from app.scheduling.scheduler import Scheduler
from app.telemetry.trace import Trace
from app.upstream import ollama
from simulation.checks import check
from simulation.run import play
from simulation.seeds import judge
from tests.support.processes import run, skip_if_quick


@pytest.mark.parametrize("seed", range(1, 25))
def test_a_seed_breaks_no_promise(seed):
    if seed > 1:
        skip_if_quick()
    verdict = judge(seed)
    assert verdict.counts["answered"] > 100
    assert not verdict.stories, "\n\n".join(verdict.stories.values())


async def test_a_seed_gives_the_same_run_in_any_process():
    command = [sys.executable, "-m", "simulation", "--seed", 11, "--seeds", 1, "--verbose"]
    first, second = [await run(*command, PYTHONHASHSEED=each) for each in "12"]
    assert first.stdout.startswith("seed 11: ")
    assert first.stdout == second.stdout


async def _unpinned(self, wanted):
    return wanted


@pytest.mark.parametrize(
    ("owner", "name", "bug", "finding"),
    [
        (Trace, "absorb", lambda self, part: None, "promise 5: the bill"),
        (Pins, "applied_to", _unpinned, "promise 2"),
        (ollama, "plainly_fits", lambda request, context: True, "promise 1"),
        (overflow, "_MEDIA", re.compile(b"no images"), "promise 1"),
        (Scheduler, "set_paused", lambda *_: None, "promise 12"),
    ],
    ids=["bill", "builds", "cut", "image", "pause"],
)
def test_the_checks_find_a_planted_bug(monkeypatch, owner, name, bug, finding):
    skip_if_quick()
    monkeypatch.setattr(owner, name, bug)
    findings = (each for seed in range(1, 40) for each in check(play(seed, requests=300)))
    assert any(f"promise {each.promise}: {each.what}".startswith(finding) for each in findings)
