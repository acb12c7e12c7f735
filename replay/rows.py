"""The traffic and the fleet of each row. The machines' speeds are assumed."""

from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

from replay.traffic import Ask, Traces
from simulator.timing import Hardware, Model

LARGE = Hardware("large", 24, 130, 8000, 1.5)
MEDIUM = Hardware("medium", 24, 105, 4000, 1.0)
SMALL = Hardware("small", 12, 55, 1500, 0.5)
MAC = Hardware("Mac", 48, 60, 650, 1.5)
CPU = Hardware("CPU", 32, 8, 60, 0.5)
CHAT = Model("chat")
SIX = [
    Model(f"model-{size}", size, active)
    for size, active in ((3, 3), (5, 5), (8, 8), (9, 9), (13, 3), (19, 3))
]


class Row(NamedTuple):
    name: str
    fleet: Sequence[Hardware]
    draw: Callable[[Traces], list[Ask]]

    @property
    def machines(self) -> str:
        return ", ".join(
            e.name + f" \N{MULTIPLICATION SIGN} {e.slots}" * (e.slots > 1) for e in self.fleet
        )


def _slots(hardware: Hardware, slots: int) -> Hardware:
    return hardware._replace(slots=slots)


def _mixed(traces: Traces) -> list[Ask]:
    completions = traces.chats(0.03, Model("completer", 3, 3), "code")
    return traces.agents(3, 4, Model("coder", 9, 5)) + traces.chats(0.02, CHAT) + completions


ROWS = (
    Row("Azure chats, 1.2%", (LARGE, SMALL, MAC, CPU), lambda t: t.chats(0.012, CHAT)),
    Row("Azure chats, 5%", (LARGE, SMALL, MAC, CPU), lambda t: t.chats(0.05, CHAT)),
    Row(
        "Azure chats, 12%", (_slots(LARGE, 4), _slots(SMALL, 2), MAC), lambda t: t.chats(0.12, CHAT)
    ),
    Row("Kimi chats, 11%", [MEDIUM] * 4, lambda t: t.conversations(0.11, 2, CHAT)),
    Row("Kimi chats, 6%", (_slots(LARGE, 2), SMALL, MAC), lambda t: t.conversations(0.06, 2, CHAT)),
    Row("Eight agents", [MEDIUM] * 3, lambda t: t.agents(8, 4, CHAT)),
    Row("Five agents", (LARGE, MEDIUM, MAC), lambda t: t.agents(5, 4, CHAT)),
    Row("Six models, like machines", [MEDIUM] * 3, lambda t: t.many_models(1000, 6, SIX)),
    Row("Six models", (LARGE, SMALL, MAC), lambda t: t.many_models(1000, 6, SIX)),
    Row("Agents, chats, completions", (LARGE, MEDIUM, SMALL, MAC), _mixed),
    Row(
        "Agents and chats, one model",
        [MEDIUM] * 3,
        lambda t: t.agents(12, 4, CHAT) + t.chats(0.04, CHAT),
    ),
    Row("Azure chats, 8%, like machines", [_slots(MEDIUM, 4)] * 2, lambda t: t.chats(0.08, CHAT)),
)


def fleet_of(row: Row, random: Random, is_varied: bool) -> list[Hardware]:
    """In any order, since people do not list the fastest first. Tuning is done on varied speeds."""

    def varied(speed: float) -> float:
        return speed * random.uniform(0.7, 1.4) if is_varied else speed

    return [
        each._replace(
            writes=varied(each.writes), reads=varied(each.reads), loads=varied(each.loads)
        )
        for each in random.sample(row.fleet, len(row.fleet))
    ]
