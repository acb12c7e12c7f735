"""How long a call would take on a runner. What was never measured there is borrowed or guessed."""

from app.scheduling.demand import Demand
from app.scheduling.estimates.speed import context_slowness
from app.scheduling.state import Lease, Runner

_GUESSED_PER_TOKEN, _GUESSED_PER_CHARACTER, _GUESSED_LOAD_PER_BYTE = 0.02, 0.0005, 1e-9
_GUESSED_ANSWER_TOKENS, _GUESSED_TOKENS_PER_CHARACTER = 200, 0.3
"""These and the three above, a modest GPU's seconds, last only until a model's first answer."""
_UNMEASURED = 0.6
"""It is taken to need this share of the fleet's usual time, so that it gets tried and measured."""
_ON_CPU = 10
"""But this many times that time, if it is seen to run on a CPU."""
_MEASURED_FOR = 3600.0
"""After this long unused, a slow backend counts as unmeasured, in case it has been mended."""


def per_token(runner: Runner, now: float) -> float:
    own, usual = runner.speed.per_token.value, runner.fleet_speed.per_token.value
    return _own_or_borrowed(runner, own, usual or _GUESSED_PER_TOKEN, now)


def per_character(runner: Runner, now: float) -> float:
    own, usual = runner.speed.per_character.value, runner.fleet_speed.per_character.value
    return _own_or_borrowed(runner, own, usual or _GUESSED_PER_CHARACTER, now)


def run_time(runner: Runner, demand: Demand, cached_size: int, now: float) -> float:
    size = demand.prompt.size
    writing = per_token(runner, now) * answer_tokens(runner, demand) * context_slowness(size)
    return reading_time(runner, demand, cached_size, now) + writing


def reading_time(runner: Runner, demand: Demand, cached_size: int, now: float) -> float:
    return per_character(runner, now) * unread(demand.prompt.size, cached_size)


def unread(size: int, cached_size: int) -> float:
    """In characters at the start of a context, which are the quickest to read."""
    return (size - cached_size) * context_slowness((size + cached_size) / 2)


def answer_tokens(runner: Runner, demand: Demand) -> float:
    usual = runner.fleet_speed.answer_tokens.value or _GUESSED_ANSWER_TOKENS
    return min(usual, demand.max_tokens or usual) * demand.generates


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
    return measured or 1 + runner.info.size * _GUESSED_LOAD_PER_BYTE


def time_to_a_slot(runner: Runner, now: float) -> float:
    if runner.in_flight < runner.slots.count:
        return 0
    running = (time_left(lease, now) for lease in runner.leases if not lease.queued_upstream)
    soonest = min(running, default=runner.speed.slot_time.value / 2)  # another replica has them all
    ahead = sum(time_left(lease, now) for lease in runner.leases if lease.queued_upstream)
    return soonest + ahead / runner.slots.count


def time_left(lease: Lease, now: float) -> float:
    """Work that has outrun its forecast is long, and will go on for a share of its age."""
    if (runner := lease.runner) is None or lease.is_stopping or lease.is_hedge:
        return 0
    if received := lease.chunks_received:
        tokens = answer_tokens(runner, lease.demand)
        tokens = min(
            max(tokens - received, tokens / 2), (lease.demand.max_tokens or 1e9) - received
        )
        writing = tokens * per_token(runner, now) * context_slowness(lease.demand.prompt.size)
        return max(writing, (now - lease.first_byte_at) / 8)
    expected = run_time(runner, lease.demand, lease.cached_size, now)
    expected += load_time(runner) if lease.is_cold else 0
    elapsed = 0 if lease.queued_upstream else now - lease.started
    return max(expected - elapsed, elapsed / 4)


def _own_or_borrowed(runner: Runner, own: float, usual: float, now: float) -> float:
    if own and now < runner.speed.measured_at + _MEASURED_FOR:
        return own
    return usual * (_ON_CPU if runner.is_on_cpu else _UNMEASURED)
