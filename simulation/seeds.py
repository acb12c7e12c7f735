"""Plays and judges one seed."""

from collections import Counter
from hashlib import sha256
from random import Random
from typing import NamedTuple

from simulation.checks import check
from simulation.checks.pairs import same_either_way
from simulation.history import History
from simulation.run import play
from simulation.setup import OPTIMISATIONS
from simulation.tally import tally

REQUESTS = 500
"""In each run. A seed has two, one of them with an optimisation turned off."""


class Verdict(NamedTuple):
    seed: int
    counts: Counter[str]
    stories: dict[str, str]
    """For each kind of finding, that of the first."""
    fingerprint: str


def judge(seed: int, requests: int = REQUESTS) -> Verdict:
    first = play(seed, requests)
    without = Random(seed).choice(
        [each for each in OPTIMISATIONS if first.setup.uses(each)] or [""]
    )
    second = play(seed, requests, without)
    stories: dict[str, str] = {}
    for history, findings, which in (
        (first, check(first), ""),
        (second, check(second), f" without {without}"),
        (first, same_either_way(first, second, without), ""),
    ):
        for finding in findings:
            if (kind := f"promise {finding.promise}: {finding.what}") not in stories:
                stories[kind] = f"seed {seed}{which}, {finding.story(history)}"
    return Verdict(seed, tally(first) + tally(second), stories, _fingerprint(first))


def _fingerprint(history: History) -> str:
    """Two runs that differ at all soon differ in some request's backend or time."""
    endings = [(each.ask.id, each.end, each.reply.status) for each in history.outcomes]
    return sha256(repr((endings, history.visits[-1:], len(history.visits))).encode()).hexdigest()[
        :12
    ]
