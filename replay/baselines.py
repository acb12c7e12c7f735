"""What Corral is compared with. All three are told each machine's true slots."""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import mean

from replay.engine import Balancer, Call
from replay.traffic import Ask
from simulator.timing import Hardware, Job, Model, TimedMachine

_AGEING = 0.2
"""Seconds of length that a call is forgiven for each that it has waited."""
_SOON = 60


class Queueing(Balancer):
    def __init__(self, fleet: Sequence[Hardware], asks: Sequence[Ask]):
        super().__init__(fleet, asks)
        self.waiting: list[Call] = []

    def arrived(self, call: Call) -> None:
        self.waiting.append(call)
        self.dispatch()

    def finished(self, job: Job, machine: TimedMachine) -> None:
        self.dispatch()

    def dispatch(self) -> None:
        raise NotImplementedError

    def holders(self, model: Model) -> list[TimedMachine]:
        return [each for each in self.machines if each.fits(model)]

    def on(self, machine: TimedMachine, model: Model | None = None) -> list[Job]:
        jobs = (job for job, (_, where) in self.jobs.items() if where is machine)
        return [job for job in jobs if model in (None, job.model)]


class LeastConn(Queueing):
    """As HAProxy with one queue, and a pool for each model. Ties take turns."""

    def __init__(self, fleet: Sequence[Hardware], asks: Sequence[Ask]):
        super().__init__(fleet, asks)
        self.homes: dict[str, TimedMachine] = {}
        self._last_used: defaultdict[tuple[TimedMachine, Model], float] = defaultdict(float)

    def allowed(self, call: Call) -> list[TimedMachine]:
        return self.holders(call.ask.model)

    def dispatch(self) -> None:
        for call in [*self.waiting]:
            model = call.ask.model
            loads = {each: len(self.on(each, model)) for each in self.allowed(call)}
            if free := [each for each in loads if loads[each] < each.hardware.slots]:
                machine = min(free, key=lambda each: (loads[each], self._last_used[each, model]))
                self._last_used[machine, model] = self.now
                self.homes.setdefault(call.ask.session, machine)
                self.waiting.remove(call)
                self.send(call, machine)


class Sticky(LeastConn):
    """It also keeps each session on its first machine."""

    def allowed(self, call: Call) -> list[TimedMachine]:
        home = self.homes.get(call.ask.session)
        return [home] if home else super().allowed(call)


class Informed(Queueing):
    """It knows the machines' speeds, memory and caches, but not the length of an answer.

    It takes the waiting calls shortest first, and gives each the machine of least cost in seconds.
    A call starts only if that machine is free now, and otherwise holds its place in the plan.
    """

    def __init__(self, fleet: Sequence[Hardware], asks: Sequence[Ask]):
        super().__init__(fleet, asks)
        lengths = defaultdict(list)
        for first in asks:
            ask: Ask | None = first
            while ask:
                lengths[ask.model].append(ask.answer_tokens)
                ask = ask.sequel
        self._usual = {model: mean(each) for model, each in lengths.items()}
        self._recent: defaultdict[Model, deque[float]] = defaultdict(deque)

    def arrived(self, call: Call) -> None:
        self._recent[call.ask.model].append(self.now)
        super().arrived(call)

    def dispatch(self) -> None:
        def urgency(call: Call) -> float:
            shortest = min(sum(self._work(call.ask, e)) for e in self.holders(call.ask.model))
            return shortest - _AGEING * (self.now - call.arrived)

        planned = defaultdict[tuple[TimedMachine, Model], float](float)
        for machine in self.machines:
            machine.work_until(self.now)
        for call in sorted(self.waiting, key=urgency):
            ask, model = call.ask, call.ask.model
            waits = {e: self._wait(e, model) + planned[e, model] for e in self.holders(model)}
            best = min(waits, key=lambda each: waits[each] + self._cost(ask, each))
            if waits[best]:
                planned[best, model] += sum(self._work(ask, best)) / best.hardware.slots
            else:
                self.waiting.remove(call)
                self.send(call, best)

    def _work(self, ask: Ask, machine: TimedMachine) -> tuple[float, float]:
        """Reading and writing. It counts on the cache of a turn that is still running."""
        process = machine.processes.get(ask.model.name)
        running = (ask.text.shared_with(each.prompt) for each in self.on(machine, ask.model))
        cached = max((process.cached(ask.text) if process else 0, *running))
        writing = self._usual[ask.model] * machine.token_time(ask.model, ask.text.tokens)
        return machine.reading_time(ask.model, cached, ask.text.tokens), writing

    def _left(self, job: Job, machine: TimedMachine) -> float:
        usual, reading = self._usual[job.model], max(job.to_read, 0)
        if not job.began:
            loading = machine.loaded_at - self.now if machine.loading else 0
            reading = loading + machine.reading_time(job.model, 0, job.prompt.tokens)
        tokens = max(usual - job.written, usual / 2)
        return reading + tokens * machine.token_time(job.model, job.prompt.tokens)

    def _wait(self, machine: TimedMachine, model: Model) -> float:
        if len(own := self.on(machine, model)) >= machine.hardware.slots:
            return min(self._left(each, machine) for each in own)
        victims = [] if own or model.name in machine.processes else machine.victims(model)
        return max((self._left(job, machine) for e in victims for job in e.running), default=0)

    def _cost(self, ask: Ask, machine: TimedMachine) -> float:
        model, (reading, writing) = ask.model, self._work(ask, machine)
        seconds, own = reading + writing, self.on(machine, model)
        for job in own if len(own) < machine.hardware.slots else ():
            seconds += reading + 0.2 * writing + 0.2 * min(writing, self._left(job, machine))
        for job in (each for each in self.on(machine) if each.model != model):
            seconds += 2 * min(reading + writing, self._left(job, machine))
        if model.name in machine.processes:
            return seconds
        if machine.loading == model:
            return seconds + (machine.loaded_at - self.now) * (len(own) < machine.hardware.slots)
        seconds += machine.loaded_at - self.now if machine.loading else 0
        if victims := machine.victims(model):
            reloads = (machine.load_time(e.model) * min(self._soon(e.model), 1) for e in victims)
            return seconds + machine.load_time(model) + sum(reloads)
        return seconds + machine.load_time(model) / max(self._soon(model), 1)

    def _soon(self, model: Model) -> float:
        """The calls to expect in the next minute, going by the last five."""
        recent = self._recent[model]
        while recent and recent[0] < self.now - 5 * _SOON:
            recent.popleft()
        return len(recent) / 5
