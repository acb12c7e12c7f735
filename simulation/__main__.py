"""`make simulate`."""

import argparse
import gc
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from simulation.seeds import REQUESTS, judge


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m simulation")
    parser.add_argument("--seed", type=int, default=1, help="the first")
    parser.add_argument("--seeds", type=int, default=100, help="how many")
    parser.add_argument(
        "--requests", type=int, default=REQUESTS, help="in each of a seed's two runs"
    )
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="just these")
    parser.add_argument("--jobs", type=int, help="processes; by default, one for each core")
    parser.add_argument("--verbose", action="store_true", help="print each seed's fingerprint")
    arguments = parser.parse_args()

    seeds = arguments.only or range(arguments.seed, arguments.seed + arguments.seeds)
    counts, broken = Counter[str](), defaultdict[str, list[int]](list)
    with ProcessPoolExecutor(
        arguments.jobs, initializer=gc.set_threshold, initargs=(50_000,)
    ) as pool:
        for verdict in pool.map(partial(judge, requests=arguments.requests), seeds):
            counts += verdict.counts
            if arguments.verbose:
                print(f"seed {verdict.seed}: {verdict.fingerprint}", flush=True)
            for kind, story in verdict.stories.items():
                print(
                    f"{story}\n\n" * (kind not in broken or arguments.verbose), end="", flush=True
                )
                broken[kind].append(verdict.seed)
    for name, count in sorted(counts.items()):
        print(f"{count:10,} {name}")
    for kind, where in sorted(broken.items()):
        print(f"BROKEN {kind}: seeds {', '.join(map(str, where[:12]))} ({len(where)} in all)")
    print(f"{counts['requests']:,} requests, {len(seeds):,} seeds, {len(broken)} kinds of breach")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
