"""A scheduler on a fake clock."""

from app.protocol.inventory import ModelInfo
from app.protocol.prompts import fingerprint
from app.protocol.replies import Usage
from app.protocol.requests import LoadOptions
from app.scheduling.demand import Constraints, Demand, Priority
from app.scheduling.queue.lanes import Ticket
from app.scheduling.scheduler import Scheduler
from app.settings import BackendSettings
from app.settings.schema import HealthSettings, RoutingSettings, Settings


def listing(*models, context=None):
    return {model: ModelInfo(model, "digest", 100, 0, context, False, {}) for model in models}


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + messages


class Asked:
    lease = None
    was_refused = is_told_to_stop = False
    is_stoppable = True
    copy = None

    def __init__(self, desk):
        self.desk = desk

    def can_stop(self, lease):
        return self.is_stoppable

    def stop(self, lease, faster=None):
        self.is_told_to_stop = True

    def hedge(self, lease):
        self.copy = Asked(self.desk)
        self.copy.answer(lease)

    def answer(self, lease):
        assert self.is_waiting, "answered twice"
        self.lease, self.was_refused = lease, lease is None
        if lease and self.desk.sends:
            self.desk.scheduler.attempt_began(lease, self, self.desk.now)

    @property
    def is_waiting(self):
        return self.lease is None and not self.was_refused

    @property
    def on(self):
        return self.lease and self.lease.backend.name


class Desk:
    """Each keyword is a backend, with its settings. All have the models `m` and `n`."""

    def __init__(self, strategy="least-inflight", routing=None, **backends):
        self.now, self.sends = 1000.0, True
        self.scheduler = Scheduler()
        self.pool, self.slot_tests = self.scheduler.pool, []
        self.scheduler.estimates.on_slot_test = self.slot_tests.append
        entries = [BackendSettings(name=name, url=name, **more) for name, more in backends.items()]
        settings = Settings(routing=RoutingSettings(strategy=strategy, **routing or {}))
        self.scheduler.configure(entries, settings, self.now)
        for name, backend in self.pool.backends.items():
            self.scheduler.installed_listed(backend, listing("m", "n"), self.now)
            self.up(name)

    def __getitem__(self, name):
        return self.pool.backends[name]

    def slots(self, name):
        slots = self[name].runners["m"].slots
        return slots.count, slots.source

    def up(self, name):
        self.scheduler.health.probe_passed(self[name], HealthSettings(), self.now)

    def down(self, name):
        self.scheduler.health.went_down(self[name], "is off", self.now)

    def loaded(self, name, *models, context=None):
        self.scheduler.loaded_listed(
            self[name], listing(*models, context=context), self.now, self.now
        )

    def wait(self, seconds):
        self.now += seconds
        self.scheduler.tick(self.now)

    def ask(
        self, model="m", client="", priority="normal", messages=(), num_ctx=None, **constraints
    ):
        first_queued_at = constraints.pop("first_queued_at", None)
        wishes = {
            name: constraints.pop(name)
            for name in ("user", "streams", "may_be_preempted")
            if name in constraints
        }
        constraints = Constraints(model, options=LoadOptions(num_ctx), **constraints)
        prompt = fingerprint(
            {"messages": list(messages), "prompt": "hi"}, wishes.get("streams", False)
        )
        demand = Demand(
            constraints,
            client,
            Priority[priority.upper()],
            prompt,
            first_queued_at=first_queued_at,
            **wishes,
        )
        asked = Asked(self)
        asked.ticket = Ticket(demand, asked.answer)
        self.scheduler.submit(asked.ticket, self.now)
        return asked

    def finish(self, asked, seconds=None, prompt_seconds=0.0, load_seconds=0.0):
        """`seconds` is the time spent answering, as a native reply reports it."""
        usage = Usage(10, 100)
        if seconds:
            total = self.now - asked.lease.granted
            usage = Usage(10, 100, total, load_seconds, prompt_seconds, seconds)
        self.scheduler.release(asked.lease, self.now, usage)

    def fail(self, asked, fault):
        pending = self.scheduler.health.attempt_failed(asked.lease, fault, "fails", self.now)
        self.scheduler.release(asked.lease, self.now)
        return pending

    def run(self, seconds=1.0, prompt_seconds=0.0, load_seconds=0.0, **asking):
        asked = self.ask(**asking)
        self.wait(seconds + prompt_seconds + load_seconds)
        self.finish(asked, seconds, prompt_seconds, load_seconds)
        return asked

    def token(self, asked):
        self.scheduler.reply_began(asked.lease, self.now)
        self.scheduler.chunk_received(asked.lease, self.now)

    def order_served(self, running, pause=0, **waiting):
        order = []
        while waiting:
            self.wait(pause)
            self.finish(running)
            (name,) = [name for name, asked in waiting.items() if asked.lease]
            order.append(name)
            running = waiting.pop(name)
        return order
