"""When a call would finish on a runner. What was never measured there is borrowed or guessed."""

from app.scheduling.demand import Demand
from app.scheduling.estimates.caches import LIVE_FOR
from app.scheduling.state import Lease, Runner

_GUESSED_PER_TOKEN = 0.02
_GUESSED_PER_CHARACTER = 0.0005
_LEAST_PER_CHARACTER = 0.00001
_GUESSED_ANSWER_TOKENS = 200
_GUESSED_TOKENS_PER_CHARACTER = 0.3
_GUESSED_LOAD_BYTES_PER_SECOND = 1e9


def run_time(runner: Runner, demand: Demand, cached_size: int) -> float:
    reading = reading_time(runner, demand.prompt.size - cached_size)
    if not demand.generates:
        return reading
    fleet = runner.fleet_speed
    per_token = runner.speed.per_token.value or fleet.per_token.value or _GUESSED_PER_TOKEN
    return reading + per_token * answer_tokens(runner, demand)


def reading_time(runner: Runner, characters: int) -> float:
    return _per_character(runner) * characters


def answer_tokens(runner: Runner, demand: Demand) -> float:
    usual = runner.fleet_speed.answer_tokens.value or _GUESSED_ANSWER_TOKENS
    return min(usual, demand.max_tokens or usual)


def prompt_tokens(runner: Runner | None, characters: int) -> int:
    ratio = runner.fleet_speed.tokens_per_character.value if runner else None
    return round((ratio or _GUESSED_TOKENS_PER_CHARACTER) * characters)


def fits_beside_others(runner: Runner, demand: Demand) -> bool:
    """If the requests in slots that share a context fill it, the server ends them all."""
    if not (runner.context.is_shared and runner.leases):
        return True
    demands = (demand, *(lease.demand for lease in runner.leases))
    tokens = sum(prompt_tokens(runner, e.prompt.size) + answer_tokens(runner, e) for e in demands)
    return tokens < (runner.context.default or 0) and not any(
        e.needs_whole_context for e in demands
    )


def load_time(runner: Runner) -> float:
    measured = runner.speed.load.value or runner.fleet_speed.load.value
    return measured or 1 + runner.info.size / _GUESSED_LOAD_BYTES_PER_SECOND


def time_to_a_slot(runner: Runner, now: float) -> float:
    if runner.in_flight < runner.slots.count:
        return 0
    running = (time_left(lease, now) for lease in runner.leases if not lease.queued_upstream)
    soonest = min(running, default=runner.speed.slot_time.value / 2)  # another replica has them all
    ahead = sum(time_left(lease, now) for lease in runner.leases if lease.queued_upstream)
    return soonest + ahead / runner.slots.count


def time_once_granted(runner: Runner, demand: Demand, now: float) -> float:
    """From the grant to the last token, with the delay that it would cause to others."""
    backend = runner.backend
    if runner.is_loaded_for(demand.constraints.options):
        cached_size = runner.caches.cached_size(demand.prompt)
        seconds = run_time(runner, demand, cached_size)
        if not cached_size:
            seconds += cache_loss(runner, now)
        if backend.in_flight > runner.in_flight:
            seconds *= 2  # another model is competing for the same processor
        first = next(iter(runner.leases), None)
        if runner.has_room and first and first.is_cold and not first.first_byte_at:
            seconds += max(load_time(runner) - (now - first.started), 0)  # it is still loading
        return seconds

    seconds = load_time(runner) + run_time(runner, demand, 0)
    victim = backend.memory.victim(runner.model, runner.info.size)
    replaced = backend.runners.get(victim or runner.model)
    if replaced and (last_used := backend.memory.last_used(replaced.model)) is not None:
        if replaced.leases:
            seconds += max(time_left(lease, now) for lease in replaced.leases)
        seconds += cache_loss(replaced, now)
        if victim:
            seconds += _eviction_cost(replaced, now - last_used)
    return seconds


def _eviction_cost(runner: Runner, idle_for: float) -> float:
    wanted, copies = max(1 - idle_for / LIVE_FOR, 0), runner.backend.memory.copies[runner.model]
    # The last copy will have to be loaded again, and will evict another model in its turn.
    return wanted * load_time(runner) * (2 if copies <= 1 else 0.5 / copies)


def time_left(lease: Lease, now: float) -> float:
    if lease.runner is None or lease.is_stopping or lease.is_hedge:
        return 0
    expected = run_time(lease.runner, lease.demand, lease.cached_size)
    if lease.is_cold:
        expected += load_time(lease.runner)
    elapsed = 0 if lease.queued_upstream else now - lease.started
    # An answer that has outrun its forecast is a long one, and will go on for a while.
    return max(expected - elapsed, elapsed / 4)


def cache_loss(runner: Runner, now: float) -> float:
    """The time that overwriting a cached prompt is expected to cost its next turn."""
    if (displaced := runner.caches.displaced(now)) is None:
        return 0
    per_character = max(_per_character(runner), _LEAST_PER_CHARACTER)
    return displaced.reuse_probability * displaced.size * per_character


def _per_character(runner: Runner) -> float:
    measured = runner.speed.per_character.value or runner.fleet_speed.per_character.value
    return measured or _GUESSED_PER_CHARACTER
