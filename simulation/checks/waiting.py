"""Promises 8 and 9: nobody starves, no slot idles while a call waits, and work is not wasted."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from simulation import requests
from simulation.checks.evidence import faults, is_undisturbed, steady_holders
from simulation.checks.findings import Finding
from simulation.history import History, Outcome, Visit

_A_MOMENT = 0.05
"""Half of the scheduler's tick, which must not be what wakes a call."""
_LOAD_PROBE = 5.0
"""How long a call may wait while Corral finds out whether two models fit on one machine."""
_PENALTIES_LAST = 320.0
_FALLBACK_AFTER = 1.0
"""A call may join its fallback's queue this much later than its own model's."""
_SPLIT_FROM = 32
_BRIEF = 0.15
_UNRECORDED = ("unplugged", "frozen", "hung", "killed", "new context", "asleep")


def no_idle_slot(history: History) -> Iterator[Finding]:
    """Only the default promises this. The other strategies may wait for a better backend."""
    if history.setup.settings["routing"]["strategy"] != "least-inflight":
        return
    visits = _by_machine(history)
    for outcome in history.outcomes:
        ask, own = outcome.ask, history.visits_of[outcome.ask.id]
        start, end = outcome.start, own[0].start if own else outcome.start
        is_plain = ask.model != "pipeline" and not ask.is_lookup and ask.extra != "bad"
        # A prompt that may be near a context waits for a larger one.
        is_plain = is_plain and not (ask.padding or outcome.earlier)
        if end - start < _A_MOMENT or not is_plain or not _is_calm(history, start, end):
            continue
        if history.during(start, end, *_UNRECORDED):
            continue  # it may have been sent to such a machine, which would keep no record
        model = requests.models(ask)[0]
        for machine, build in steady_holders(history, outcome, model, start, end, _PENALTIES_LAST):
            if ask.texts >= _SPLIT_FROM and build not in outcome.builds:
                continue
            if not machine.fits_every_model:  # Corral then holds calls back, to load each seldom
                continue
            own = visits[machine.name]
            idle = _longest_idle(own, start, end)
            for_model = _longest_idle([each for each in own if each.model == model], start, end)
            if idle > _A_MOMENT or for_model > _LOAD_PROBE * len(history.machines):
                detail = f"{machine.name} for {idle:.2f}s, and its {model} for {for_model:.2f}s"
                yield Finding(9, "a slot was idle while it waited", outcome, detail)


def turns_are_kept(history: History) -> Iterator[Finding]:
    """Low work that has been given a turn is not stopped for calls that it was put ahead of."""
    if history.setup.settings["routing"]["strategy"] != "least-inflight":
        return
    visits, outcomes = _by_machine(history), {each.ask.id: each for each in history.outcomes}
    for outcome, stopped in _stopped_by_corral(history):
        may_leave_for_a_fallback = outcome.ask.model == "soonest"
        if not _is_low(outcome) or may_leave_for_a_fallback:
            continue
        if outcome.ask.backend and not history.machines[stopped.machine].fits_every_model:
            continue  # it may load the model where those who have a choice would rather not
        own = visits[stopped.machine]
        after = own[bisect_left(own, stopped.end, key=lambda each: each.start) :]
        winner = outcomes.get(after[0].request) if after else None
        if winner and after[0].model == stopped.model and after[0].start < stopped.end + _A_MOMENT:
            first_turn = history.visits_of[winner.ask.id][0] is after[0]
            is_rival = not (winner.ask.backend or _is_low(winner))
            is_fallback = after[0].model != requests.models(winner.ask)[0]
            queued = winner.start + _FALLBACK_AFTER * is_fallback
            was_passed = first_turn and queued < stopped.start - 1 and is_rival
            # It may have been on such a machine, which would keep no record, and not in the queue.
            was_away = history.during(winner.start, stopped.start, *_UNRECORDED)
            if was_passed and not (was_away or _was_moved(history, outcome)):
                yield Finding(8, "it earned a turn, and lost it to an earlier call", outcome)


def no_needless_work(history: History) -> Iterator[Finding]:
    settings = history.setup.settings
    for outcome, stopped in _stopped_by_corral(history):
        own = [v for v in history.visits_of[outcome.ask.id] if v.machine != stopped.machine]
        beside = [v for v in own if v.start < stopped.start < v.end]
        # It was one of a hedge's two attempts, or it moved to a faster backend.
        is_replaced = any(v.start - _A_MOMENT < stopped.end < v.end + _A_MOMENT for v in own)
        may_move = settings["routing"]["strategy"] != "weighted" and outcome.ask.stream
        is_hedged = settings["routing"]["hedge"] and (is_replaced or may_move)
        if not (settings["routing"]["preempt"] or is_hedged or outcome.ask.model == "soonest"):
            yield Finding(8, "it was pre-empted, although that is off", outcome)
        if beside and _had_an_idle_alternative(history, stopped):
            yield Finding(9, "its hedge was stopped, although another backend was idle", outcome)
    for outcome in history.outcomes:
        pieces = history.visits_of[outcome.ask.id]
        brief = [each for each in pieces if each.end - each.start < _BRIEF]
        is_tiny = len(brief) > 8 and outcome.ask.texts < 3 * len(pieces)
        if is_tiny and is_undisturbed(history, outcome):
            crowd = [
                e
                for e in history.outcomes
                if e.ask.is_embedding and e.start <= outcome.start + 0.01
            ]
            last = pieces[-1].start
            if sum(each.end > last for each in crowd) > 2 * len(history.machines):
                yield Finding(
                    9, "it was cut into tiny pieces, on a busy fleet", outcome, f"{len(pieces)}"
                )


def _stopped_by_corral(history: History) -> Iterator[tuple[Outcome, Visit]]:
    """Healthy work that ended early, although its client went on waiting."""
    unsplit = (each for each in history.outcomes if each.ask.texts < _SPLIT_FROM)
    for outcome in unsplit:
        for visit in history.visits_of[outcome.ask.id]:
            is_early = visit.end < outcome.end - outcome.ask.reads_after - _A_MOMENT
            is_early = is_early and not history.during(
                visit.end, visit.end, "pause", subject=visit.machine
            )
            # A machine that thaws reads the requests that Corral had given up on meanwhile.
            is_sick = faults(history, visit.machine, visit.start - _A_MOMENT, visit.end)
            if visit.was_stopped and visit.is_work and is_early and not is_sick:
                yield from [(outcome, visit)] * _is_calm(history, visit.start, visit.end)


def _had_an_idle_alternative(history: History, hedge: Visit) -> bool:
    """For the request that took the hedge's place."""
    there = (each for each in history.visits if each.machine == hedge.machine)
    near = [each for each in there if abs(each.start - hedge.end) < _A_MOMENT / 10]
    whole = (
        each for each in history.outcomes if each.ask.texts < _SPLIT_FROM and not each.ask.padding
    )
    outcomes = (each for each in whole if each.ask.id in {v.request for v in near})
    for outcome in outcomes if history.setup.settings["routing"]["strategy"] != "fastest" else ():
        model, span = requests.models(outcome.ask)[0], (hedge.end - 1, hedge.end)
        for machine, _ in steady_holders(history, outcome, model, *span, _PENALTIES_LAST):
            own = (each for each in history.visits if each.machine == machine.name)
            is_idle = not any(each.start < hedge.end + 1 and each.end > span[0] for each in own)
            if is_idle and not machine.entry.get("tier") and machine.fits_every_model:
                return True
    return False


def _was_moved(history: History, outcome: Outcome) -> bool:
    """To a backend that would begin it sooner, and so for its own sake."""
    line = re.compile(rf"'id': '{outcome.ask.id}'[^}}]*'why': 'moved'")
    return any(line.search(text) for when, text in history.log if when >= outcome.start)


def _is_low(outcome: Outcome) -> bool:
    return outcome.ask.is_low or outcome.ask.client == "bulk"


def _is_calm(history: History, start: float, end: float) -> bool:
    return not history.during(start - 1, end, "restart", "kill Corral", "hold up Corral", "change")


def _by_machine(history: History) -> defaultdict[str, list[Visit]]:
    visits = defaultdict(list)
    for visit in history.visits:
        visits[visit.machine].append(visit)
    return visits


def _longest_idle(visits: list[Visit], start: float, end: float) -> float:
    longest, busy_until = 0.0, start
    for visit in visits[: bisect_left(visits, end, key=lambda each: each.start)]:
        if visit.end > busy_until:
            longest, busy_until = max(longest, visit.start - busy_until), visit.end
    return max(longest, end - busy_until)
