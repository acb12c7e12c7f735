"""Promises 6, 10, 11 and 13: keys, leftovers, privacy, and a true history."""

import json
from collections.abc import Iterator

from simulation.checks.findings import Finding
from simulation.history import History
from simulation.requests import PRIVATE

_ON_ITS_WAY = 0.01
_PARTS = ("queue", "wake", "load", "reading", "writing", "retry")
_SECRETS = (PRIVATE, "secret-", "corral-", "simulated")
"""In prompts; in keys and conversations' IDs; in stored keys; in answers."""


def nobody_without_a_key(history: History) -> Iterator[Finding]:
    for outcome in history.outcomes if history.setup.clients else ():
        ask, visits = outcome.ask, history.visits_of[outcome.ask.id]
        if ask.extra == "no key" and (visits or outcome.succeeded):
            yield Finding(6, "a caller with no key got in", outcome)
        for period in history.during(outcome.start, outcome.end, "revoked", subject=ask.client):
            is_delayed = history.during(
                period.start - 1, outcome.end, "frozen", "unplugged", "hold up Corral"
            )
            has_old_key = outcome.start < period.end
            if (
                visits
                and visits[0].start > period.start + _ON_ITS_WAY
                and has_old_key
                and not is_delayed
            ):
                yield Finding(6, "a revoked key started a request", outcome)


def history_is_true(history: History) -> Iterator[Finding]:
    reply = json.loads(history.at_the_end["/corral/requests?limit=1000"])
    rows = {each["id"]: each for each in reply["requests"] if not each["step"]}
    for outcome in (each for each in history.outcomes if each.succeeded and not each.ask.is_lookup):
        if (row := rows.get(outcome.ask.id)) is None:
            if not (reply["next"] or history.during(outcome.start, outcome.end + 9, "kill Corral")):
                yield Finding(13, "an answered request is not in the history", outcome)
            continue
        parts = sum(row[f"{each}_seconds"] for each in _PARTS)
        if not parts - 0.01 <= row["seconds"] <= outcome.end - outcome.start + 0.01:
            yield Finding(13, "its times do not add up", outcome, str(row))
        if row["truncated"] != outcome.was_told("truncated") or row["outcome"] != "ok":
            yield Finding(13, "the history differs from what the client got", outcome, str(row))


def nothing_is_left(history: History) -> Iterator[Finding]:
    for bug in history.bugs:
        yield Finding(0, "an exception", None, bug)
    status = json.loads(history.at_the_end["/corral/status"])
    counts = [status["queued"], *(each["in_flight"] for each in status["backends"])]
    counts += [model["in_flight"] for each in status["backends"] for model in each["models"]]
    if any(counts):
        yield Finding(10, "an idle Corral counts requests", None, str(counts))
    if history.left_over:
        yield Finding(10, "tasks or connections outlive Corral", None, str(history.left_over[:3]))


def nothing_private_is_shown(history: History) -> Iterator[Finding]:
    shown = {path: reply.decode() for path, reply in history.at_the_end.items()}
    shown["the log"] = "\n".join(text for _, text in history.log)
    for place, text in shown.items():
        for secret in _SECRETS:
            if (at := text.replace("corral-sync-", "").find(secret)) >= 0:
                yield Finding(11, f"{place} shows something private", None, text[at - 80 : at + 80])
