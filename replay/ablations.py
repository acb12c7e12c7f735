"""Turns each of the scheduler's heuristics off in turn, to show what it is worth."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from math import inf
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from bench.harness import SCHEDULING, Bench
from replay.measure import measure
from replay.rows import ROWS
from simulator.virtual import loop

_WORTH_KEEPING = 1.03
_STRATEGIES = ("default", "fastest")


def _always(value: object) -> object:
    return lambda *_: value


ABLATIONS: dict[str, dict[str, object]] = {
    "Rescue": {"reclaim.rescues": _always(())},
    "Hedges and moves": {"reclaim.stragglers": _always(())},
    "Turns weigh work": {"queue.lanes.Ticket.work": 1},
    "A cached call goes first": {"queue.overtaking.best_cached": _always(0)},
    "Reading again counts twice": {"policy.seconds._READING_AGAIN": 1},
    "Overwriting a cache costs": {"estimates.caches.PromptCaches.loss": _always(0)},
    "Only as often as chats go on": {"policy.seconds._chance_of_a_sequel": _always(1)},
    "Misses are learned": {"estimates.caches.PromptCaches.correct": _always(None)},
    "Slots slow each other": {"policy.seconds._crowding": _always(0)},
    "Models slow each other": {"policy.seconds._other_models": _always(0)},
    "Long contexts are slower": {"estimates.speed._TWICE_AS_SLOW_AT": inf},
    "Loads are shared": {"policy.seconds._SHARED_MINUTES": 0},
    "A first load is shared more": {"policy.seconds._TRIAL_MINUTES": 1},
    "Evicting costs": {"policy.seconds._eviction": _always(0)},
    "An unseen eviction is doubted": {"policy.seconds._MAY_NOT_FIT": 1},
    "The unmeasured may be fast": {"estimates.forecast._UNMEASURED": 1},
    "A CPU is slow": {"estimates.forecast._ON_CPU": 0.6},
    "Waiting counts against waiting": {"policy.seconds._IMPATIENCE": 0},
    "Models run in turns": {"policy.swaps.Swaps._must_wait": _always(False)},
    "One co-load probe at a time": {"policy.swaps.Swaps._should_spare_a_probe": _always(False)},
    "No load for a short backlog": {"policy.swaps.Swaps._ends_before_a_load": _always(False)},
    "Sending ahead": {"state.Runner.useful_ahead": _always(0)},
}


def ablate(
    folder: Path, seeds: Sequence[int], pool: Executor, names: Sequence[str]
) -> Iterator[str]:
    """Rows of a table. The invented workloads are slow, and run only if no trace decides."""

    def on_traces(name: str) -> dict[str, float]:
        return _merged(pool, partial(_on_traces, folder, seeds, name), range(len(ROWS)))

    def on_workloads(name: str) -> dict[str, float]:
        return _merged(pool, partial(_on_workload, seeds[0], name), SCHEDULING)

    whole = on_traces("") | on_workloads("")
    for name in names or ABLATIONS:
        ratios = {where: value / whole[where] for where, value in on_traces(name).items()}
        if max(ratios.values()) < _WORTH_KEEPING:
            ratios |= {where: value / whole[where] for where, value in on_workloads(name).items()}
        worst = max(ratios, key=ratios.__getitem__)
        yield f"| {name} | {ratios[worst] - 1:+.0%} | {worst} | {min(ratios.values()) - 1:+.0%} |"


def _merged(
    pool: Executor, work: partial[dict[str, float]], parts: Sequence[object]
) -> dict[str, float]:
    return {where: value for each in pool.map(work, parts) for where, value in each.items()}


@contextmanager
def _without(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for target, value in ABLATIONS.get(name, {}).items():
            stack.enter_context(patch(f"app.scheduling.{target}", value))
        yield


def _on_traces(folder: Path, seeds: Sequence[int], name: str, number: int) -> dict[str, float]:
    with _without(name):
        runs = [measure(folder, _STRATEGIES, False, number, seed) for seed in seeds]
    row = ROWS[number].name
    figures = {f"{row}, {e}": mean(run[e].answer for run in runs) for e in _STRATEGIES}
    return figures | {
        f"{row}, {e}, chats": mean(r[e].chat_answer for r in runs) for e in _STRATEGIES
    }


def _on_workload(seed: int, name: str, workload: str) -> dict[str, float]:
    bench = Bench(seed, with_peers=False, is_quiet=True)
    with _without(name):
        loop.run(import_module(f"bench.workloads.{workload}").run(bench))
    times = (each for each in bench.figures if each.unit != "x" and "worst" not in each.workload)
    return {f"*{each.workload}*, {each.subject}": each.value for each in times}
