"""The order of the calls that wait for one model: by priority, in turn by client, by arrival."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from app.protocol.requests import LoadOptions
from app.scheduling.demand import Constraints, Demand, Priority
from app.scheduling.state import Lease

AGEING, PASSES = 10.0, 8
"""A lane gains a level of priority for each such time, and so many turns, that it goes unserved.

Time alone would erase priorities when answers are long. Lanes age, not calls: an old backlog of
low calls earns one turn, and does not bury the others.
"""

_READ_IN_AN_ANSWER = 16_000
"""The characters that a GPU reads in the time of a usual answer."""
_place, _user_place = attrgetter("place"), attrgetter("user_place")
_priority: Callable[["Lane"], Priority] = attrgetter("priority")


@dataclass(slots=True, eq=False)
class Ticket:
    demand: Demand
    answer: Callable[[Lease | None], None]
    """Called once, unless withdrawn: with a lease, or with None if no backend is left for it."""
    submitted: float = 0
    arrival: int = 0
    place: tuple[float, float, int] | None = None
    """Its turn, seniority and arrival, while it is queued."""
    passed_up_since: float | None = None
    overtaken: float = 0
    """How much of its patience calls that had a cache ready have used, from 0 to 1."""
    user_place: tuple[float, int] | None = None
    """Its turn among its client's users, and its arrival."""

    @property
    def work(self) -> float:
        return 1 + self.demand.prompt.size // _READ_IN_AN_ANSWER


@dataclass(slots=True)
class Lane:
    """Calls that the same backends can take, so that one that cannot run blocks no other."""

    constraints: Constraints
    priority: Priority
    served: float
    passed: int = 0
    tickets: list[Ticket] = field(default_factory=list)
    users: dict[str, "_Users"] = field(default_factory=dict)
    """For each client that names its users."""

    def front(self, depth: int) -> list[Ticket]:
        """A client's places go to its users in turn, whoever of them was first to queue."""
        if not self.users:
            return self.tickets[:depth]
        seen: Counter[str] = Counter()
        for index in range(min(depth, len(self.tickets))):
            if (ticket := self.tickets[index]).user_place:
                client = ticket.demand.client
                due, seen[client] = self.users[client].tickets[seen[client]], seen[client] + 1
                assert due.place
                self.tickets[bisect_left(self.tickets, due.place, key=_place)] = ticket
                self.tickets[index], ticket.place, due.place = due, due.place, ticket.place
        return self.tickets[:depth]

    def urgency(self, now: float) -> tuple[float, Priority]:
        levels = min((now - self.served) // AGEING, self.passed // PASSES)
        return self.priority - levels, self.priority


class _Turns:
    """Weighted fair queueing: a call's turn is when it would end, if all clients shared equally.

    So a backlog delays another client by one call, and a light call passes a heavy one.
    """

    def __init__(self) -> None:
        self._clock = self._running = 0.0
        self._served_until: dict[str, float] = {}
        self._waiting: dict[str, tuple[int, float, float]] = {}
        """Each client's calls, their work, and the last one's turn."""

    def join(self, client: str, work: float) -> float:
        calls, backlog, last = self._waiting.get(client, (0, 0, 0))
        earliest = max(self._clock, self._served_until.get(client, 0))
        turn = min(max(last, earliest), earliest + backlog) + work  # cancelled calls cost nothing
        self._waiting[client] = calls + 1, backlog + work, turn
        return turn

    def leave(self, client: str, work: float, served_in: float | None) -> None:
        if served_in is not None:
            shared = min(self._clock + self._running, served_in - work / 2)
            self._clock = max(self._clock, shared, served_in - work)
            self._running = work / len(self._waiting)
            self._served_until = {c: t for c, t in self._served_until.items() if t > self._clock}
            self._served_until[client] = self._clock + work
        calls, backlog, last = self._waiting.pop(client)
        if calls > 1:
            self._waiting[client] = calls - 1, backlog - work, last


class _Users:
    """One client's calls in a lane, in the order in which its users should be served."""

    def __init__(self) -> None:
        self.tickets: list[Ticket] = []
        self._turns = _Turns()

    def add(self, ticket: Ticket) -> None:
        ticket.user_place = (self._turns.join(ticket.demand.user, ticket.work), ticket.arrival)
        insort(self.tickets, ticket, key=_user_place)

    def remove(self, ticket: Ticket, was_served: bool) -> None:
        assert ticket.user_place
        del self.tickets[bisect_left(self.tickets, ticket.user_place, key=_user_place)]
        self._turns.leave(
            ticket.demand.user, ticket.work, ticket.user_place[0] if was_served else None
        )


class ModelQueue:
    def __init__(self) -> None:
        self.lanes: dict[tuple[Constraints, Priority], Lane] = {}
        self._turns = {priority: _Turns() for priority in Priority}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    @property
    def best_priority(self) -> Priority:
        return min(map(_priority, self.lanes.values()))

    def add(self, ticket: Ticket, now: float) -> bool:
        """Returns whether it is the only one in its lane."""
        demand = ticket.demand
        if demand.first_queued_at is None:
            turn = self._turns[demand.priority].join(demand.client, ticket.work)
            ticket.place = (turn, 0, ticket.arrival)
        else:
            ticket.place = (-1, demand.first_queued_at, ticket.arrival)
        key = _lane_key(demand)
        if (lane := self.lanes.get(key)) is None:
            lane = self.lanes[key] = Lane(*key, served=now)
        insort(lane.tickets, ticket, key=_place)
        self._size += 1
        if demand.user and demand.first_queued_at is None:
            lane.users.setdefault(demand.client, _Users()).add(ticket)
        return len(lane.tickets) == 1

    def has_aged(self, ticket: Ticket, now: float) -> bool:
        return self.lanes[_lane_key(ticket.demand)].urgency(now)[0] < ticket.demand.priority

    def remove(self, ticket: Ticket, served: float | None = None) -> None:
        assert ticket.place is not None
        demand = ticket.demand
        lane = self.lanes[key := _lane_key(demand)]
        if ticket.user_place:
            lane.users[demand.client].remove(ticket, served is not None)
            if not lane.users[demand.client].tickets:
                del lane.users[demand.client]
        # The turn stays with the lane's first call, or a newcomer would join behind all that
        # were passed over.
        turn = None if served is None else _place(lane.tickets[0])[0]
        del lane.tickets[bisect_left(lane.tickets, ticket.place, key=_place)]
        if demand.first_queued_at is None:
            self._turns[demand.priority].leave(demand.client, ticket.work, turn)
        ticket.place, self._size = None, self._size - 1
        if not lane.tickets:
            del self.lanes[key]
        if served is not None:
            for other in self.lanes.values():
                other.passed += 1
            lane.served, lane.passed = served, 0


def in_order(lanes: list[Lane], depth: int, now: float) -> list[Ticket]:
    """The first `depth` tickets of each lane, in the order in which they should be served."""
    if len(lanes) == 1:
        return lanes[0].front(depth)
    ranked = [(lane.urgency(now), ticket) for lane in lanes for ticket in lane.front(depth)]
    ranked.sort(key=lambda pair: (pair[0], pair[1].place))
    return [ticket for _, ticket in ranked]


def _lane_key(demand: Demand) -> tuple[Constraints, Priority]:
    """Every call may have its own options, so it keeps only what decides where the prompt fits."""
    wanted = demand.constraints
    if any(wanted.options):
        num_ctx = min(wanted.options.num_ctx or 0, wanted.min_context)
        wanted = wanted._replace(options=LoadOptions(num_ctx or None))
    return wanted, demand.priority
