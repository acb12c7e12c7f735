"""What a lease teaches about its runner's slots and speed."""

from app.ollama.replies import Usage
from app.scheduling.runner import Lease, Runner
from app.scheduling.slots import Span

_TELLING_WAIT = 0.25
"""A trial that was ahead for less than this may just have been in Ollama's work before the slot."""


def count_concurrent_streams(runner: Runner) -> None:
    """At each token of a trial, count the streams that have kept going since the last began."""
    if any(
        lease.chunks_received and lease not in runner.stream_baseline for lease in runner.leases
    ):
        runner.stream_baseline = {
            lease: lease.chunks_received for lease in runner.leases if lease.chunks_received
        }
    else:
        # Two more tokens each, since one may have been on its way at the roll call.
        going = sum(
            lease.chunks_received >= then + 2 for lease, then in runner.stream_baseline.items()
        )
        runner.slots.saw_at_once(going)


def learn_slots(runner: Runner, lease: Lease, usage: Usage, now: float) -> None:
    span = Span.of(usage, lease.granted, now)
    if span and runner.last_sent_ahead >= lease.granted:
        runner.slots.saw_span(span)
    if lease.tested_slot_count != runner.slots.count or lease.is_cold or not lease.demand.generates:
        return

    ahead_for = lease.started - lease.granted
    if usage.answer_seconds:
        began = now - usage.prompt_seconds - usage.answer_seconds
        if lease.is_ahead and runner.held_elsewhere:  # nobody here saw the other request end
            lease.started, ahead_for = began, began - lease.granted - usage.load_seconds
        if ahead_for >= _TELLING_WAIT and began >= lease.started - _TELLING_WAIT / 5:
            runner.slots.trial_waited()
    elif lease.chunks_received and ahead_for >= _TELLING_WAIT + 2 * abs(
        lease.first_byte_at - lease.started
    ):
        runner.slots.trial_waited()
    else:
        runner.slots.trial_gave_no_sign()


def learn_speed(runner: Runner, lease: Lease, usage: Usage, now: float) -> None:
    prompt_seconds, answer_seconds = usage.prompt_seconds, usage.answer_seconds
    if answer_seconds:
        (runner.speed.load if lease.is_cold else runner.speed.overhead).add(usage.load_seconds)
        if lease.is_cold:
            runner.fleet_speed.load.add(usage.load_seconds)
    elif lease.is_cold or lease.is_ahead:
        return  # with no timings in the reply, a load or a wait would pass for work
    elif not lease.demand.generates:
        prompt_seconds = now - lease.started
    elif lease.chunks_received > 1:
        prompt_seconds, answer_seconds = (
            lease.first_byte_at - lease.started,
            now - lease.first_byte_at,
        )
    else:
        answer_seconds = now - lease.started

    runner.speed.slot_time.add(prompt_seconds + answer_seconds)
    runner.fleet_speed.answer_tokens.add(usage.answer_tokens)
    for speed in (runner.speed, runner.fleet_speed):
        speed.per_token.add(answer_seconds, usage.answer_tokens)
        speed.per_character.add(prompt_seconds, lease.demand.prompt.size - lease.cached_size)
