"""`make replay TRACES=FOLDER`."""

import argparse
import asyncio
import gc
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

from bench.harness import Bench
from replay import report
from replay.ablations import ABLATIONS, ablate
from replay.calibration import calibrate
from replay.chart import draw
from replay.desktops import day
from replay.measure import BALANCERS, measure
from replay.rows import ROWS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m replay")
    parser.add_argument(
        "traces", type=Path, help="a folder; docs/benchmarks.md says what to put there"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=range(301, 306))
    parser.add_argument("--varied", action="store_true", help="draw the speeds too, for tuning")
    parser.add_argument("--chart", type=Path, default=Path("docs/replay.svg"))
    parser.add_argument(
        "--ablate", nargs="*", choices=ABLATIONS, metavar="HEURISTIC", help="or all"
    )
    parser.add_argument("--real", action="store_true", help="check the machine model instead")
    parser.add_argument("--day", action="store_true", help="a day with desktops that sleep")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(initializer=gc.set_threshold, initargs=(100_000,)) as pool:
        try:
            if arguments.real:
                asyncio.run(calibrate(arguments.traces, bench := Bench(arguments.seeds[0], False)))
                return any(each.is_met is False for each in bench.figures)
            if arguments.day:
                rows = day(arguments.traces, arguments.seeds)
            elif arguments.ablate is not None:
                rows = ablate(arguments.traces, arguments.seeds, pool, arguments.ablate)
            else:
                return _compare(arguments, pool)
            for row in rows:
                print(row, flush=True)
        except FileNotFoundError as error:
            parser.error(f"{error.filename} is missing; docs/benchmarks.md says where to get it")
    return 0


def _compare(arguments: argparse.Namespace, pool: Executor) -> int:
    run = partial(measure, arguments.traces, [*BALANCERS], arguments.varied)
    started = {
        row.name: [pool.submit(run, number, seed) for seed in arguments.seeds]
        for number, row in enumerate(ROWS)
    }
    rows = {name: [each.result() for each in runs] for name, runs in started.items()}
    print(*report.table(rows), sep="\n")
    arguments.chart.write_text(draw({name: report.answers(runs) for name, runs in rows.items()}))
    targets = [*report.targets(rows)]
    for subject, figure, most in targets:
        if figure > most or "geometric" in subject:
            print(
                f"{subject}: {figure:.3f}, {'MISSES' if figure > most else 'meets'} <= {most:.3g}"
            )
    missed = sum(figure > most for _, figure, most in targets)
    print(f"{len(targets) - missed} targets met, {missed} missed")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
