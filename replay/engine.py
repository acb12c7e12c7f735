"""The clock, and what every balancer in a replay has in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from math import inf

from replay.traffic import Ask
from simulator.timing import Hardware, Job, Text, TimedMachine

START = 1000.0


@dataclass(slots=True, eq=False)
class Call:
    ask: Ask
    arrived: float
    first_token: float = 0
    ended: float = 0
    written: int = 0
    """By machines that it has left."""


class Balancer(ABC):
    def __init__(self, fleet: Sequence[Hardware], asks: Sequence[Ask]):
        self.machines = [*map(TimedMachine, fleet)]
        self.models = [*dict.fromkeys(each.model for each in asks)]
        self.jobs: dict[Job, tuple[Call, TimedMachine]] = {}
        self.now = START
        self.next_tick = inf
        self._arrivals = [(START + ask.at, number, ask) for number, ask in enumerate(asks)]

    @abstractmethod
    def arrived(self, call: Call) -> None: ...

    @abstractmethod
    def finished(self, job: Job, machine: TimedMachine) -> None: ...

    def spoke(self, job: Job) -> None:  # noqa: B027
        pass

    def tick(self) -> None:  # noqa: B027
        pass

    def send(self, call: Call, machine: TimedMachine) -> Job:
        ask = call.ask
        prompt = Text(ask.text.tokens + call.written, ask.text.blocks)
        job = Job(ask.model, prompt, max(ask.answer_tokens - call.written, 1), self.now)
        self.jobs[job] = call, machine
        machine.send(job)
        return job

    def run(self) -> list[Call]:
        arrivals, calls, ended = self._arrivals, list[Call](), 0
        heapify(arrivals)
        while arrivals or ended < len(calls):
            machine = min(self.machines, key=lambda each: each.next_event)
            arrival = arrivals[0][0] if arrivals else inf
            self.now = min(machine.next_event, arrival, self.next_tick)
            if self.now == inf:
                raise RuntimeError("calls are waiting, and nothing will ever serve them")
            if self.now == machine.next_event:
                ended += self._advance(machine)
            elif self.now == arrival:
                calls.append(Call(heappop(arrivals)[2], self.now))
                self.arrived(calls[-1])
            else:
                self.tick()
        return calls

    def _advance(self, machine: TimedMachine) -> int:
        spoken, done = machine.advance(self.now)
        for job in spoken:
            call = self.jobs[job][0]
            call.first_token = call.first_token or self.now
            self.spoke(job)
        for job in done:
            (call := self.jobs.pop(job)[0]).ended = self.now
            if sequel := call.ask.sequel:
                heappush(self._arrivals, (self.now + sequel.at, hash(sequel.text), sequel))
            self.finished(job, machine)
        return len(done)
