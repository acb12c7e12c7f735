"""`make bench`."""

import argparse
import resource
import sys
from importlib import import_module
from pathlib import Path

import uvloop

from bench.chart import draw
from bench.harness import SCHEDULING, Bench
from simulator.virtual import loop

WORKLOADS = (
    *SCHEDULING,
    "cost",
    "scale",
    "heavy",
    "stalls",
    "real",
    "restore",
    "copy",
    "usage",
    "history",
    "translation",
    "frozen",
    "batch",
    "conversations",
    "pipelines",
    "replicas",
)

parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--no-peers", action="store_true", help="leave out nginx and HAProxy")
parser.add_argument("--virtual", action="store_true", help="only Corral, on a virtual clock")
parser.add_argument("--chart", type=Path, help="write an SVG chart to this file")
arguments = parser.parse_args()
if unknown := set(arguments.workloads) - set(SCHEDULING if arguments.virtual else WORKLOADS):
    parser.error(f"no such workload: {', '.join(unknown)}")

most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
bench = Bench(arguments.seed, with_peers=not (arguments.no_peers or arguments.virtual))
for workload in arguments.workloads or (SCHEDULING if arguments.virtual else WORKLOADS):
    (loop.run if arguments.virtual else uvloop.run)(
        import_module(f"bench.workloads.{workload}").run(bench)
    )
if arguments.chart:
    arguments.chart.write_text(draw(bench.figures))
missed = [figure for figure in bench.figures if figure.is_met is False]
print(f"{sum(bool(figure.is_met) for figure in bench.figures)} targets met, {len(missed)} missed")
sys.exit(bool(missed))
