"""How long an Ollama machine takes, with contention, expiry and caches counted in tokens.

It has no HTTP and no clock of its own, so that hours of traffic replay in a second.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

_REFERENCE_GB = 5
_SLOWED_BY_EACH = 0.2
"""Each further answer slows the others by this share."""
_WHILE_READING = 0.1
"""Answers get this share of their speed while a prompt is being read."""
_TOKENS_IN_RAM = 65_536
"""For displaced prompts: 8 GiB, at 128 KB a token."""
_MOST_LOADED, _GB_A_MODEL = 3, 1
_DONE = 1e-9


class Hardware(NamedTuple):
    """Its speeds are for a model of 5 GB."""

    name: str
    gigabytes: float
    writes: float
    reads: float
    loads: float
    """Gigabytes a second. The other two are tokens."""
    slots: int = 1
    keep_alive: float = 300
    twice_as_slow_at: float = 40_000
    """Tokens of context."""

    def slowness(self, model: "Model", context: float) -> float:
        return model.active_gigabytes / _REFERENCE_GB * (1 + context / self.twice_as_slow_at)


class Model(NamedTuple):
    name: str
    gigabytes: float = _REFERENCE_GB
    active_gigabytes: float = _REFERENCE_GB


class Text(NamedTuple):
    """Texts that have the same block in the same place are equal up to there."""

    tokens: int = 0
    blocks: tuple[object, ...] = ()

    def shared_with(self, other: "Text") -> int:
        mine, theirs = self.blocks, other.blocks
        count = bisect_left(
            range(min(len(mine), len(theirs))), True, key=lambda n: mine[n] != theirs[n]
        )
        return count and min(self.tokens * count // len(mine), other.tokens)

    def beginning(self, tokens: int) -> "Text":
        return Text(tokens, self.blocks[: len(self.blocks) * tokens // max(self.tokens, 1)])


@dataclass(slots=True, eq=False)
class Job:
    model: Model
    prompt: Text
    answer_tokens: int
    sent: float
    loaded: float = 0
    began: float = 0
    spoke: float = 0
    cached: int = 0
    to_read: float = 0
    """Seconds, if it had the machine to itself. So is `to_write`."""
    to_write: float = 0
    per_token: float = 0
    share: float = 0

    @property
    def written(self) -> int:
        return max(self.answer_tokens - int(self.to_write / self.per_token), 1) if self.spoke else 0


@dataclass(slots=True, eq=False)
class Process:
    """A loaded model."""

    model: Model
    idle_slots: list[Text]
    used: float
    running: list[Job] = field(default_factory=list)
    waiting: list[Job] = field(default_factory=list)
    in_ram: list[Text] = field(default_factory=list)

    def cached(self, prompt: Text) -> int:
        return max(map(prompt.shared_with, (*self.idle_slots, *self.in_ram)), default=0)

    def take_slot(self, prompt: Text) -> int:
        """As llama.cpp does. Returns how many tokens need not be read."""
        nearest = max(self.idle_slots, key=prompt.shared_with)
        is_near = prompt.shared_with(nearest) > prompt.tokens / 10
        self.idle_slots.remove(held := nearest if is_near else self.idle_slots[0])
        shared = prompt.shared_with(held)
        if shared >= held.tokens / 2 > 0:
            return shared
        saved = max(self.in_ram, key=prompt.shared_with, default=Text())
        if (restored := prompt.shared_with(saved)) > max(shared, saved.tokens / 4):
            self.in_ram.remove(saved)
            shared = restored
        self.in_ram.append(held)
        excess = sum(each.tokens for each in self.in_ram) - _TOKENS_IN_RAM
        while excess > 0:
            excess -= self.in_ram.pop(0).tokens
        return shared


class TimedMachine:
    def __init__(self, hardware: Hardware):
        self.hardware = hardware
        self.processes: dict[str, Process] = {}
        self.loading: Model | None = None
        self.loaded_at = inf
        self.unloaded: list[Job] = []
        """They wait for their model."""
        self.now = 0.0
        self.next_event = inf

    def fits(self, *models: Model) -> bool:
        needed = sum(each.gigabytes + _GB_A_MODEL for each in models)
        return len(models) <= _MOST_LOADED and needed <= self.hardware.gigabytes

    def reading_time(self, model: Model, start: int, end: int) -> float:
        slowness = self.hardware.slowness(model, (start + end) / 2)
        return (end - start) * slowness / self.hardware.reads

    def token_time(self, model: Model, context: int) -> float:
        return self.hardware.slowness(model, context) / self.hardware.writes

    def load_time(self, model: Model) -> float:
        return model.gigabytes / self.hardware.loads

    def victims(self, model: Model) -> list[Process]:
        """Those that must go for it to load: idle ones first, the least recently used first."""
        kept = sorted(self.processes.values(), key=lambda each: (bool(each.running), each.used))
        count = next(
            n for n in range(len(kept) + 1) if self.fits(model, *(e.model for e in kept[n:]))
        )
        return kept[:count]

    def send(self, job: Job) -> None:
        self.work_until(job.sent)
        self.unloaded.append(job)
        self._plan()

    def cancel(self, job: Job, now: float) -> None:
        self.work_until(now)
        process = self.processes.get(job.model.name)
        if process and job in process.running:
            read = job.prompt.tokens if job.spoke else job.cached
            self._free(process, job, job.prompt.beginning(read))
        else:
            (process.waiting if process else self.unloaded).remove(job)
        if all(each.model != self.loading for each in self.unloaded):
            self.loading, self.loaded_at = None, inf  # Ollama abandons such a load
        self._plan()

    def advance(self, now: float) -> tuple[list[Job], list[Job]]:
        """To `next_event` at the latest. Returns the jobs that have just spoken, and those done."""
        self.work_until(now)
        spoken, done = [], []
        if self.loading and now >= self.loaded_at:
            empty = [Text()] * self.hardware.slots
            self.processes[self.loading.name] = Process(self.loading, empty, now)
            self.loading, self.loaded_at = None, inf
        for name, process in [*self.processes.items()]:
            for job in [*process.running]:
                if not job.spoke and job.to_read < _DONE:
                    job.spoke = now
                    spoken.append(job)
                if job.spoke and job.to_write < _DONE:
                    self._free(process, job, job.prompt)
                    done.append(job)
            if not process.running and now >= process.used + self.hardware.keep_alive:
                del self.processes[name]
        self._plan()
        return spoken, done

    def work_until(self, now: float) -> None:
        elapsed, self.now = now - self.now, now
        for job in (job for each in self.processes.values() for job in each.running):
            if job.spoke:
                job.to_write -= elapsed * job.share
            else:
                job.to_read -= elapsed * job.share

    def _free(self, process: Process, job: Job, held: Text) -> None:
        process.running.remove(job)
        process.idle_slots.append(held)
        process.used = self.now

    def _plan(self) -> None:
        for job in [each for each in self.unloaded if each.model.name in self.processes]:
            self.unloaded.remove(job)
            job.loaded = self.now
            self.processes[job.model.name].waiting.append(job)
        for process in self.processes.values():
            while process.waiting and process.idle_slots:
                self._begin(process, process.waiting.pop(0))
        if self.unloaded and not self.loading:
            self._load(self.unloaded[0].model)
        self._share_out()

    def _begin(self, process: Process, job: Job) -> None:
        job.began, job.cached = self.now, process.take_slot(job.prompt)
        job.per_token = self.token_time(job.model, job.prompt.tokens)
        job.to_read = self.reading_time(job.model, job.cached, job.prompt.tokens) + job.per_token
        job.to_write = job.per_token * (job.answer_tokens - 1)
        process.running.append(job)

    def _load(self, model: Model) -> None:
        victims = self.victims(model)
        if not any(each.running for each in victims):
            for each in victims:
                del self.processes[each.model.name]
            self.loading, self.loaded_at = model, self.now + self.load_time(model)

    def _share_out(self) -> None:
        """Busy models take turns on the processor. In each, one prompt is read at a time."""
        busy, self.next_event = (
            sum(bool(e.running) for e in self.processes.values()),
            self.loaded_at,
        )
        for process in self.processes.values():
            if not process.running:
                self.next_event = min(self.next_event, process.used + self.hardware.keep_alive)
            reading = [each for each in process.running if not each.spoke]
            crowding = 1 + _SLOWED_BY_EACH * (len(process.running) - len(reading) - 1)
            for job in process.running:
                if job.spoke:
                    job.share = (_WHILE_READING if reading else 1) / crowding / busy
                else:
                    job.share = (job is reading[0]) / busy
                if job.share:
                    left = max(job.to_write if job.spoke else job.to_read, 0)
                    self.next_event = min(self.next_event, self.now + left / job.share)
