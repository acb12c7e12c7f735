"""The table of a replay, and its targets."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean, mean

from replay.measure import BALANCERS, Figures

Runs = Sequence[Mapping[str, Figures]]
"""One row's figures for each seed, by balancer."""
_WORTH_ADVISING = 1.05


def answers(runs: Runs) -> dict[str, float]:
    return {name: mean(run[name].answer for run in runs) for name in BALANCERS}


def table(rows: Mapping[str, Runs]) -> Iterator[str]:
    yield f"| Traffic | {' | '.join(BALANCERS)} | Worst first token: default; informed | Advised |"
    yield "|---" + "|--:" * (len(BALANCERS) + 2) + "|"
    for row, runs in rows.items():
        cells = [f"{each:.2f}" for each in answers(runs).values()]
        cells.append(f"{_worst(runs, 'default'):.0f}; {_worst(runs, 'informed'):.0f}")
        cells.append(f"{mean(run['default'].advised for run in runs):.0%}")
        yield f"| {row} | {' | '.join(cells)} |"


def targets(rows: Mapping[str, Runs]) -> Iterator[tuple[str, float, float]]:
    """Each with its figure, and the most that this may be."""
    for replies in ("", " /v1"):
        default, fastest, ratios = f"default{replies}", f"fastest{replies}", []
        for row, runs in rows.items():
            took = answers(runs)
            ratios.append(took[fastest] / took["informed"])
            best = min(took["leastconn"], took["sticky"], took[default])
            yield f"{row}: {fastest} over informed", ratios[-1], 1.12
            yield f"{row}: {fastest} over the best other", took[fastest] / best, 1.02
            yield f"{row}: {default} over leastconn", took[default] / took["leastconn"], 1.02
            worst = _worst(runs, default) / _worst(runs, "informed")
            yield f"{row}: {default}'s worst first token over informed's", worst, 3
        yield f"{fastest} over informed, as a geometric mean", geometric_mean(ratios), 1.05
    for row, runs in rows.items():
        if advised := [run for run in runs if run["default"].advised > 0.1]:
            took = answers(advised)
            gain = took["fastest"] / took["default"]
            yield f"{row}: fastest over default, where it was advised", gain, 1 / _WORTH_ADVISING


def _worst(runs: Runs, name: str) -> float:
    return max(run[name].worst_first_token for run in runs)
