"""Corral's real scheduler, told what the relay and the health checker would tell it."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil

from app.protocol.inventory import Listing, ModelInfo
from app.protocol.replies import Usage
from app.protocol.servers import ServerInfo
from app.scheduling.demand import Constraints, Demand
from app.scheduling.queue.lanes import Ticket
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease, Runner
from app.settings import Settings
from replay.engine import Balancer, Call
from replay.traffic import Ask
from simulator.timing import Hardware, Job, Model, TimedMachine

_TICK, _PROBE = 0.3, 2.0
"""Corral really ticks three times as often, which would triple the time that a replay takes."""
_SERVER = ServerInfo(version="0.33.0")
"""It does not say how much of a prompt was cached."""
_LONGEST_CONTINUED = 10_000
"""Tokens. A stream with a longer prompt, or with tools, is not moved once it has begun."""


class Corral(Balancer):
    """It is given only the machines' names, as it would be their URLs."""

    def __init__(
        self,
        fleet: Sequence[Hardware],
        asks: Sequence[Ask],
        strategy: str,
        has_timings: bool = True,
    ):
        super().__init__(fleet, asks)
        self._has_timings = has_timings
        self.scheduler = scheduler = Scheduler()
        self._leases: dict[Job, Lease] = {}
        self._due: list[Callable[[], None]] = []
        """The scheduler may not be called from its own callbacks."""
        self._listed: dict[str, object] = {}
        self._next_probe = self.now
        self.advised = 0
        """The calls that came while status advised `fastest`."""
        self._named = {f"machine-{number}": each for number, each in enumerate(self.machines)}
        settings = Settings.model_validate(
            {"backends": [*self._named], "routing": {"strategy": strategy}}
        )
        scheduler.configure([*settings.backends], settings, self.now)
        scheduler.estimates.on_slot_test = lambda runner: self._due.append(
            partial(self._test, runner)
        )
        self._backends = dict(zip(self.machines, scheduler.pool.backends.values(), strict=True))
        self._machines = {backend: machine for machine, backend in self._backends.items()}
        for machine, backend in self._backends.items():
            scheduler.health.server_described(backend, _SERVER, self.now)
            installed = _listing([*filter(machine.fits, self.models)], machine)
            scheduler.installed_listed(backend, installed, self.now)
            scheduler.health.probe_passed(backend, settings.health, self.now)

    def arrived(self, call: Call) -> None:
        if self.now > self._next_probe:  # probes go on while nothing happens
            self._probe()
        self.advised += self.scheduler.picker.advisor.is_clear(self.now)
        self._submit(call, Constraints(call.ask.model.name))
        self._settle()

    def spoke(self, job: Job) -> None:
        self.scheduler.reply_began(self._leases[job], self.now)
        self._deliver(job)
        self._settle()

    def finished(self, job: Job, machine: TimedMachine) -> None:
        self._deliver(job)
        lease, usage = self._leases.pop(job), Usage(job.prompt.tokens, job.answer_tokens)
        if self._has_timings:
            usage.total_seconds, usage.load_seconds = (
                self.now - job.sent,
                job.loaded - job.sent + 1e-3,
            )
            usage.prompt_seconds = job.spoke - job.began - job.per_token
            usage.answer_seconds = self.now - job.spoke + job.per_token
        self.scheduler.release(lease, self.now, usage)
        self._list(machine)
        self._settle()

    def tick(self) -> None:
        for job, (_, machine) in self.jobs.items():
            if job.spoke:
                machine.work_until(self.now)
                self._deliver(job)
        if self.now >= self._next_probe:
            self._probe()
        self.scheduler.tick(self.now)
        self.next_tick = float("inf")
        self._settle()

    def can_stop(self, lease: Lease) -> bool:
        ask = self.jobs[self._job_of(lease)][0].ask
        return not lease.first_byte_at or (
            ask.kind != "agent" and ask.text.tokens < _LONGEST_CONTINUED
        )

    def stop(self, lease: Lease, faster: Runner | None = None) -> None:
        self._due.append(partial(self._move, lease, faster))

    def hedge(self, lease: Lease) -> None:
        raise AssertionError("every call here is a stream, and those are never raced")

    def _move(self, lease: Lease, faster: Runner | None) -> None:
        del self._leases[job := self._job_of(lease)]
        call, machine = self.jobs.pop(job)
        call.written += job.written
        machine.cancel(job, self.now)
        self.scheduler.release(lease, self.now)
        wanted = lease.demand.constraints
        if faster:
            self.scheduler.estimates.was_too_slow(lease, self.now)
            wanted = wanted._replace(moving_to=faster.backend.name)
        self._submit(call, wanted, first_queued_at=call.arrived)

    def _submit(
        self, call: Call, wanted: Constraints, first_queued_at: float | None = None
    ) -> None:
        ask = call.ask
        demand = Demand(wanted, ask.session, prompt=ask.prompt, streams=True)
        demand.first_queued_at, demand.is_partial = first_queued_at, bool(call.written)

        def granted(lease: Lease | None) -> None:
            assert lease
            self._due.append(partial(self._begin, call, lease))

        self.scheduler.submit(Ticket(demand, granted), self.now)

    def _begin(self, call: Call, lease: Lease) -> None:
        self.scheduler.attempt_began(lease, self, self.now)
        self._leases[self.send(call, self._machines[lease.backend])] = lease

    def _deliver(self, job: Job) -> None:
        lease = self._leases[job]
        for _ in range(job.written - lease.chunks_received):
            self.scheduler.chunk_received(lease, self.now)

    def _probe(self) -> None:
        self._next_probe = self.now + _PROBE
        for machine in self.machines:
            if self._listed.get(self._backends[machine].name) != [*machine.processes]:
                self._list(machine)

    def _list(self, machine: TimedMachine) -> None:
        backend, models = self._backends[machine], [e.model for e in machine.processes.values()]
        self._listed[backend.name] = [*machine.processes]
        self.scheduler.loaded_listed(backend, _listing(models, machine), self.now, self.now)

    def _test(self, runner: Runner) -> None:
        slots = self._machines[runner.backend].hardware.slots
        self.scheduler.estimates.slots_tested(runner, slots, True, self.now)

    def _job_of(self, lease: Lease) -> Job:
        return next(job for job, each in self._leases.items() if each is lease)

    def _settle(self) -> None:
        while self._due:
            self._due.pop(0)()
        if self.jobs or self.scheduler.queued:
            self.next_tick = min(self.next_tick, ceil(self.now / _TICK + 0.01) * _TICK)


def _listing(models: Sequence[Model], machine: TimedMachine) -> Listing:
    entry = {"size_vram": int(machine.hardware.name != "CPU")}
    return {
        e.name: ModelInfo(e.name, e.name, int(e.gigabytes * 1e9), 0, None, False, entry)
        for e in models
    }
