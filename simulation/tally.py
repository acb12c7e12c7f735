"""Counts what really occurred in a run, so that a clean result can be believed."""

import re
from collections import Counter

from simulation.checks.failures import cause_of
from simulation.history import History

_LOGGED = re.compile(r"'(why|degraded)': '([^']*)'")
_METRIC = re.compile(
    r"^corral_(retries|continuations|preemptions|hedges|split_calls)_total(.*) (.+)", re.M
)


def tally(history: History) -> Counter[str]:
    counts = Counter({"requests": len(history.outcomes)})
    for outcome in history.outcomes:
        ask = outcome.ask
        if outcome.error:
            counts[f"error: {cause_of(outcome, history) or 'UNDOCUMENTED'}"] += 1
        elif not outcome.succeeded:
            counts[f"no reply: {outcome.reply.ending}"] += 1
        else:
            counts["answered"] += 1
            counts[f"answered on {ask.path}"] += 1
            features = {
                "a conversation's turn": ask.conversation,
                "a pipeline": ask.model == "pipeline",
                "a heartbeat": outcome.reply.body.startswith(b":")
                or _begins_empty(outcome.answer.frames),
                f"{ask.extra}": ask.extra,
            }
            counts.update(f"feature: {name}" for name, occurred in features.items() if occurred)
    counts.update(f"event: {each.what}" for each in history.periods)
    counts.update(f"feature: {hook} hook" for *_, hook in history.hooks)
    counts.update(
        f"served by: {history.machines[each.machine].generation}" for each in history.visits
    )
    for _, text in history.log:
        counts.update(f"{name}: {value}" for name, value in _LOGGED.findall(text))
    # A restart of Corral starts these from zero, so they are lower bounds.
    for name, labels, value in _METRIC.findall(history.at_the_end["/metrics"].decode()):
        result = "".join(re.findall(r'outcome="(\w+)"', labels))
        counts[f"feature: {name} {result}".strip()] += int(float(value))
    return counts


def _begins_empty(frames: list[dict[str, object]]) -> bool:
    return len(frames) > 1 and frames[0].get("message") == {"role": "assistant", "content": ""}
