"""What is wrong with the fleet, in words that an operator can act on."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from time import monotonic
from typing import NamedTuple

from app.fleet.placement import lacked_by
from app.fleet.versions import current_copies, disagreement
from app.runtime.services import Service
from app.scheduling.estimates.slots import SlotSource
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Runner
from app.settings import SettingsRef
from app.telemetry.problems import Problems


class Problem(NamedTuple):
    kind: str
    """A metric label."""
    backend: str
    """Empty if it is the whole fleet's."""
    text: str
    model: str = ""
    """If it has one, only those who may use that model are told."""
    client: str = ""
    """If it names one, only that client and admins are told."""


class ProblemLog(Service):
    """Gathers the problems, for status, and logs each when it begins."""

    def __init__(self, scheduler: Scheduler, settings: SettingsRef):
        self._settings = settings
        self._known = Problems()
        self.sources: list[Callable[[], Iterable[Problem]]] = [
            lambda: fleet_problems(scheduler, monotonic())
        ]

    def find(self) -> list[Problem]:
        return [each for source in self.sources for each in source()]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._settings.current.health.interval)
            self.update(self.find())

    def update(self, problems: Sequence[Problem]) -> None:
        for ended in self._known.keys() - problems:
            self._known.ended(ended)
        for problem in problems:
            self._known.met(problem.text, problem)


def fleet_problems(scheduler: Scheduler, now: float) -> Iterator[Problem]:
    for model, runners in scheduler.pool.holders.items():
        up = (each for each in runners if each.backend.health.is_reachable)
        for problem in chain(_of_model(model, runners), *(_of_runner(e, runners) for e in up)):
            yield problem._replace(model=model)
    for backend in scheduler.pool.backends.values():
        is_empty = backend.installed == {} and backend.health.is_reachable
        if is_empty and lacked_by(backend, scheduler.pool):
            text = f"{backend.name} has no models; run `corral sync --to {backend.name}`"
            yield Problem("empty", backend.name, text)
    if scheduler.picker.advisor.is_clear(now):
        cause = "requests often go to a free machine when a busy one would finish them sooner"
        yield Problem("strategy", "", f"{cause}; try `--strategy fastest`")


def _of_model(model: str, runners: Sequence[Runner]) -> Iterator[Problem]:
    if text := disagreement(current_copies(runners)):
        yield Problem("digests", "", text)
    failing = [e for e in runners if e.penalties.load_failure and e.backend.health.is_reachable]
    if failing := [each for each in failing if model not in each.backend.loaded]:
        causes = "; ".join(f"{e.backend.name} {e.penalties.load_failure}" for e in failing)
        advice = "Free some memory, or leave it out with `models`"
        yield Problem("load", "", f"{model} could not be loaded: {causes}. {advice}")
    known = [runner for runner in runners if runner.context.default]
    if len({runner.context.default for runner in known}) > 1:
        contexts = ", ".join(f"{each.backend.name} has {each.context.default:,}" for each in known)
        advice = "Long prompts go to the larger; set it alike on each (OLLAMA_CONTEXT_LENGTH)"
        text = f"the default contexts of {model} differ: {contexts}. {advice}"
        yield Problem("contexts", "", text)


def _of_runner(runner: Runner, peers: Sequence[Runner]) -> Iterator[Problem]:
    name, model = runner.backend.name, runner.model
    if runner.is_stale:
        advice = f"it is being brought up to date, as `corral sync {model}` would"
        yield Problem("stale", name, f"{name} missed a change to {model}; {advice}")
    if runner.penalties.is_hung:
        text = f"{name} answers probes, but no request for {model}; restart its Ollama"
        yield Problem("hung", name, text)
    if runner.penalties.gave_garbage and runner.penalties.strikes:
        text = f"{name} gives garbage for {model}, where others answer; restart its Ollama"
        yield Problem("garbage", name, text)
    is_on_cpu = runner.is_on_cpu and model in runner.backend.loaded
    if is_on_cpu and any(each.backend.has_gpu for each in peers):
        advice = "if it has a GPU, check its driver and free memory, and restart its Ollama"
        yield Problem("cpu", name, f"{name} is running {model} on its CPU; {advice}")
    if runner.slots.source is SlotSource.UNKNOWN:
        advice = "set its `slots`" + " to its OLLAMA_NUM_PARALLEL" * runner.backend.server.is_ollama
        text = f"Corral cannot tell how many requests {name} runs at once for {model}: {advice}"
        yield Problem("slots", name, text)
