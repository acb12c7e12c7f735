"""What a lease teaches about its runner's slots and speed."""

from app.ollama.replies import Usage
from app.scheduling.runner import Lease, Runner
from app.scheduling.slots import Span

_TELLING_WAIT = 0.25
"""A trial that was ahead for less than this may just have been in Ollama's work before the slot."""


def call_the_roll(runner: Runner) -> None:
    """At each token of a trial, count the streams that have kept going since the last began."""
    if any(lease.pulses and lease not in runner.roll_call for lease in runner.leases):
        runner.roll_call = {lease: lease.pulses for lease in runner.leases if lease.pulses}
    else:
        # Two more tokens each, since one may have been on its way at the roll call.
        going = sum(lease.pulses >= then + 2 for lease, then in runner.roll_call.items())
        runner.slots.saw_at_once(going)


def learn_slots(runner: Runner, lease: Lease, usage: Usage, now: float) -> None:
    span = Span.of(usage, lease.granted, now)
    if span and runner.last_crowded >= lease.granted:
        runner.slots.saw_span(span)
    if lease.trial_of != runner.slots.count or lease.is_cold or not lease.demand.generates:
        return

    ahead_for = lease.started - lease.granted
    if usage.answer_seconds:
        began = now - usage.prompt_seconds - usage.answer_seconds
        if lease.is_ahead and runner.held_elsewhere:  # nobody here saw the other request end
            lease.started, ahead_for = began, began - lease.granted - usage.load_seconds
        if ahead_for >= _TELLING_WAIT and began >= lease.started - _TELLING_WAIT / 5:
            runner.slots.trial_waited()
    elif lease.pulses and ahead_for >= _TELLING_WAIT + 2 * abs(lease.first_heard - lease.started):
        runner.slots.trial_waited()
    else:
        runner.slots.trial_gave_no_sign()


def learn_pace(runner: Runner, lease: Lease, usage: Usage, now: float) -> None:
    prompt_seconds, answer_seconds = usage.prompt_seconds, usage.answer_seconds
    if answer_seconds:
        (runner.pace.load if lease.is_cold else runner.pace.overhead).add(usage.load_seconds)
        if lease.is_cold:
            runner.fleet_pace.load.add(usage.load_seconds)
    elif lease.is_cold or lease.is_ahead:
        return  # with no timings in the reply, a load or a wait would pass for work
    elif not lease.demand.generates:
        prompt_seconds = now - lease.started
    elif lease.pulses > 1:
        prompt_seconds, answer_seconds = lease.first_heard - lease.started, now - lease.first_heard
    else:
        answer_seconds = now - lease.started

    runner.pace.slot_time.add(prompt_seconds + answer_seconds)
    runner.fleet_pace.answer_tokens.add(usage.answer_tokens)
    for pace in (runner.pace, runner.fleet_pace):
        pace.per_token.add(answer_seconds, usage.answer_tokens)
        pace.per_character.add(prompt_seconds, lease.demand.prompt.size - lease.cached_size)
