"""Runs one row, with one seed, through each balancer."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from statistics import mean
from typing import NamedTuple

from replay.baselines import Informed, LeastConn, Sticky
from replay.corral import Corral
from replay.engine import Balancer
from replay.rows import ROWS, fleet_of
from replay.traffic import Ask, Traces
from simulator.timing import Hardware

BALANCERS: dict[str, Callable[[Sequence[Hardware], Sequence[Ask]], Balancer]] = {
    "leastconn": LeastConn,
    "sticky": Sticky,
    "informed": Informed,
    "default": partial(Corral, strategy="least-inflight"),
    "fastest": partial(Corral, strategy="fastest"),
    "default /v1": partial(Corral, strategy="least-inflight", has_timings=False),
    "fastest /v1": partial(Corral, strategy="fastest", has_timings=False),
}


class Figures(NamedTuple):
    answer: float
    """Mean seconds for a whole one."""
    worst_first_token: float
    chat_answer: float
    advised: float
    """The share of calls that came while status advised `fastest`."""


def measure(
    folder: Path, names: Sequence[str], is_varied: bool, number: int, seed: int
) -> dict[str, Figures]:
    random = Random(seed * 100 + number)
    asks, fleet = (
        ROWS[number].draw(Traces(folder, random)),
        fleet_of(ROWS[number], random, is_varied),
    )
    figures = {}
    for name in names:
        calls = (balancer := BALANCERS[name](fleet, asks)).run()
        chats = [each for each in calls if each.ask.kind == "chat"] or calls
        figures[name] = Figures(
            mean(each.ended - each.arrived for each in calls),
            max(each.first_token - each.arrived for each in calls),
            mean(each.ended - each.arrived for each in chats),
            balancer.advised / len(calls) if isinstance(balancer, Corral) else 0,
        )
    return figures
