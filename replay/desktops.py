"""A day with one machine that is always on, and two desktops that sleep."""

from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path
from random import Random
from statistics import mean, quantiles

from app.fleet.power.policy import backlogs_outlasting
from app.scheduling.state import Backend
from app.settings.hooks import SleepSettings
from app.settings.schema import HealthSettings
from replay.corral import Corral
from replay.engine import START, Call
from replay.rows import CHAT, LARGE, MAC, MEDIUM
from replay.traffic import HOUR, Ask, Traces

_FLEET = (MAC, LARGE, MEDIUM)
_REQUESTS, _AGENTS = 3000, 4
_STARTS_IN = 30.0
_SLEEPS_AFTER = SleepSettings(command=("true",)).after


class WithDesktops(Corral):
    """The real scheduler and the real rule for waking. Sleep and start are modelled here."""

    def __init__(self, asks: Sequence[Ask], strategy: str, may_wake: bool):
        super().__init__(_FLEET, asks, strategy)
        self._may_wake = may_wake
        self._desktops = [*self.scheduler.pool.backends.values()][1:]
        self._woken_at: dict[Backend, float] = {}
        self.awake_seconds = 0.0
        for each in self._desktops:
            self.scheduler.health.went_down(each, "is asleep", self.now)

    def arrived(self, call: Call) -> None:
        self._switch()
        super().arrived(call)

    def tick(self) -> None:
        self._switch()
        super().tick()

    def run(self) -> list[Call]:
        calls, self.now = super().run(), inf
        self._switch()
        return calls

    def _switch(self) -> None:
        health, now = self.scheduler.health, self.now
        for backend, woken_at in [*self._woken_at.items()]:
            if not backend.health.is_reachable and now >= woken_at + _STARTS_IN:
                health.probe_passed(backend, HealthSettings(), woken_at + _STARTS_IN)
            sleeps_at = max(backend.used_at, woken_at + _STARTS_IN) + _SLEEPS_AFTER
            if now > sleeps_at and not backend.leases:
                self.awake_seconds += min(sleeps_at, START + 24 * HOUR) - self._woken_at.pop(
                    backend
                )
                health.went_down(backend, "is asleep", sleeps_at)
        is_waking = any(not each.health.is_reachable for each in self._woken_at)
        asleep = [each for each in self._desktops if each not in self._woken_at]
        may_wake = self._may_wake and asleep and not is_waking
        if may_wake and backlogs_outlasting(_STARTS_IN, asleep[0], self.scheduler, now):
            self._woken_at[asleep[0]] = now


def day(folder: Path, seeds: Sequence[int]) -> Iterator[str]:
    """The rows of a table."""
    yield "| Desktops | Strategy | Hours awake | Mean answer | First token: 50%, 95%, 99% |"
    yield "|---|---|--:|--:|--:|"
    days = [_traffic(Traces(folder, random := Random(seed)), random) for seed in seeds]
    for strategy in ("least-inflight", "fastest"):
        for desktops in ("always on", "woken", "never on"):
            calls, hours = list[Call](), []
            for asks in days:
                sleepy = WithDesktops(asks, strategy, may_wake=desktops == "woken")
                calls += (
                    Corral(_FLEET, asks, strategy) if desktops == "always on" else sleepy
                ).run()
                hours.append(48 if desktops == "always on" else sleepy.awake_seconds / HOUR)
            waits = quantiles((each.first_token - each.arrived for each in calls), n=100)
            first = ", ".join(f"{waits[each - 1]:.1f}" for each in (50, 95, 99))
            answer = mean(each.ended - each.arrived for each in calls)
            yield f"| {desktops} | {strategy} | {mean(hours):.1f} | {answer:.1f} | {first} |"


def _traffic(traces: Traces, random: Random) -> list[Ask]:
    agents = traces.agents(_AGENTS, 4, CHAT)
    for first_turn in agents:
        first_turn.at = random.uniform(9, 17) * HOUR
    return traces.many_models(_REQUESTS, 24, [CHAT] * 8) + agents
