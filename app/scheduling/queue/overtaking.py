"""Lets a free backend take a waiting call that it has cached, ahead of one that it has not."""

from collections.abc import Callable, Sequence

from app.scheduling.demand import Constraints
from app.scheduling.estimates.caches import WORTH_KEEPING
from app.scheduling.queue.lanes import Ticket
from app.scheduling.state import Runner

Choices = tuple[Sequence[Runner], Sequence[Runner]]
"""The runners that are ready for a call, and all that suit it."""
ChoicesFor = Callable[[Constraints], Choices]

_BY_ITS_OWN, _BY_OTHERS = 16, 2
"""How many times a call may be overtaken by its own user's calls, or by other people's."""


def best_cached(front: Sequence[Ticket], choices_for: ChoicesFor) -> int:
    """The index of the call that should go first."""
    best, best_gain, head = 0, None, front[0].demand
    for index, ticket in enumerate(front):
        if ticket.demand.priority != head.priority:
            break
        if index and ticket.demand.prompt.size >= WORTH_KEEPING:
            if best_gain is None:
                best_gain = _gain(front[0], choices_for)
            if (gain := _gain(ticket, choices_for)) > best_gain + WORTH_KEEPING / 2:
                best, best_gain = index, gain
        if ticket.overtaken >= 1:
            break
    return best


def note_overtaking(winner: Ticket, overtaken: Sequence[Ticket]) -> None:
    whose = (winner.demand.client, winner.demand.user)
    for ticket in overtaken:
        is_own = (ticket.demand.client, ticket.demand.user) == whose
        ticket.overtaken += 1 / (_BY_ITS_OWN if is_own else _BY_OTHERS)


def _gain(ticket: Ticket, choices_for: ChoicesFor) -> int:
    """How much more of it is cached on a ready runner than on any that it could wait for."""
    (ready, candidates), prompt = choices_for(ticket.demand.constraints), ticket.demand.prompt
    here = max((each.caches.cached_size(prompt) for each in ready), default=0)
    busy = (each for each in candidates if each not in ready)
    return here - max((each.caches.cached_size(prompt) for each in busy), default=0)
