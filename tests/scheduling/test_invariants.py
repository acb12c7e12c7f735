"""Random arrivals, completions, cancellations and outages."""

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.scheduling import Desk, turns

BACKEND = st.fixed_dictionaries(
    {
        "slots": st.sampled_from([1, 2, "auto"]),
        "weight": st.sampled_from([0.4, 1, 3]),
        "tier": st.integers(0, 1),
        "labels": st.sampled_from([[], ["gpu"]]),
        "models": st.sampled_from([["*"], ["m"]]),
    }
)
NAME = st.sampled_from("abc")
PICK = st.integers(0, 50)


class Scheduling(RuleBasedStateMachine):
    desk = None

    @initialize(
        strategy=st.sampled_from(["least-inflight", "fastest", "weighted"]),
        backends=st.fixed_dictionaries(dict.fromkeys("abc", BACKEND)),
    )
    def start(self, strategy, backends):
        self.desk, self.backends, self.calls = Desk(strategy, **backends), backends, []

    @property
    def running(self):
        copies = [each.copy for each in self.calls if each.copy]
        return [each for each in self.calls + copies if each.lease]

    @property
    def waiting(self):
        return [each for each in self.calls if each.is_waiting]

    @rule(
        count=st.integers(1, 6),
        model=st.sampled_from("mn"),
        client=st.sampled_from("xy"),
        priority=st.sampled_from(["high", "normal", "low"]),
        labels=st.frozensets(st.just("gpu")),
        backend=st.none() | NAME,
        num_ctx=st.sampled_from([None, 8192]),
        user=st.sampled_from(["", "ann", "bob"]),
        streams=st.booleans(),
        messages=st.sampled_from([[], turns("x" * 9000), turns("x" * 9000, "y", "z")]),
    )
    def arrive(self, count, **asking):
        self.calls += [self.ask(asking) for _ in range(count)]
        self.give_way()

    def ask(self, asking, displacements=0):
        asked = self.desk.ask(**asking, may_be_preempted=displacements < 3)
        asked.asking, asked.displacements = asking, displacements
        return asked

    def forget(self, asked):
        """Ends a call's other lease, as the relay does when either of them has answered."""
        for call in [each for each in self.calls if asked in (each, each.copy)]:
            self.calls.remove(call)
            for other in {call, call.copy} - {asked, None}:
                self.desk.scheduler.release(other.lease, self.desk.now)

    def give_way(self):
        while asked := next((each for each in self.running if each.is_told_to_stop), None):
            if asked.lease.is_hedge:
                next(each for each in self.calls if each.copy is asked).copy = None
                self.desk.scheduler.release(asked.lease, self.desk.now)
            else:
                self.forget(asked)
                self.desk.scheduler.release(asked.lease, self.desk.now)
                self.calls.append(self.ask(asked.asking, asked.displacements + 1))

    @rule(seconds=st.sampled_from([0.5, 3, 30]))
    def pass_time(self, seconds):
        self.desk.wait(seconds)
        self.give_way()

    @precondition(lambda self: self.running)
    @rule(
        pick=PICK, seconds=st.sampled_from([0.1, 5]), how=st.sampled_from(["timed", "", "failed"])
    )
    def end(self, pick, seconds, how):
        asked = self.running[pick % len(self.running)]
        self.desk.now += seconds
        self.forget(asked)
        if how == "failed":
            asked.lease.backend.health.record_failure("fails", asked.lease.granted, self.desk.now)
            self.desk.scheduler.release(asked.lease, self.desk.now)
        else:
            self.desk.finish(asked, seconds if how else None)
        while self.desk.slot_tests:
            runner = self.desk.slot_tests.pop()
            self.desk.scheduler.estimates.slots_tested(runner, 2, True, self.desk.now)
        self.give_way()  # with no tick, which would hide a lost wake-up

    @precondition(lambda self: self.waiting)
    @rule(pick=PICK)
    def cancel(self, pick):
        asked = self.waiting[pick % len(self.waiting)]
        self.calls.remove(asked)
        self.desk.scheduler.withdraw(asked.ticket)

    @rule(name=NAME, is_up=st.booleans(), is_draining=st.booleans())
    def change(self, name, is_up, is_draining):
        self.desk.scheduler.set_draining(self.desk[name], is_draining and is_up, self.desk.now)
        self.desk.up(name) if is_up else self.desk.down(name)
        self.give_way()

    @invariant()
    def counts_match_the_calls(self):
        assert self.desk.scheduler.queued == len(self.waiting)
        for name in self.backends:
            assert set(self.desk[name].leases) == {c.lease for c in self.running if c.on == name}

    @invariant()
    def no_copy_keeps_a_call_waiting(self):
        for asked in self.waiting:
            candidates = self.desk.pool.candidates(asked.ticket.demand.constraints, self.desk.now)
            assert not any(lease.is_hedge for each in candidates for lease in each.leases)

    @invariant()
    def no_configured_slot_count_is_exceeded(self):
        for name, given in self.backends.items():
            for model in "mn" if given["slots"] != "auto" else "":
                assert self.in_flight(name, model) <= given["slots"]

    @invariant()
    def least_inflight_leaves_no_call_beside_an_eligible_backend(self):
        scheduler = self.desk.scheduler
        is_plain = (
            scheduler.routing.strategy == "least-inflight"
            and not scheduler.swaps.may_hold_back(self.desk.now)
        )
        for asked in self.waiting if is_plain else ():
            constraints = asked.ticket.demand.constraints
            for name, given in self.backends.items():
                backend = self.desk[name]
                if (
                    backend.health.is_reachable
                    and backend.health.slow_start_limit is None
                    and not backend.is_draining
                    and given["models"] in (["*"], [constraints.model])
                    and constraints.labels <= set(given["labels"])
                    and constraints.backend in (None, name)
                ):
                    slots = backend.runners[constraints.model].slots.count
                    assert self.in_flight(name, constraints.model) >= slots

    def in_flight(self, name, model):
        return sum(c.on == name and c.lease.runner.model == model for c in self.running)

    def teardown(self):
        """Nothing starves and nothing leaks: once the work is done, all is empty."""
        if self.desk:
            while self.running:
                self.end(0, 1, "timed")
            assert not self.waiting
            assert not self.desk.scheduler.queues
            assert not any(self.desk[name].leases for name in self.backends)


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(
    max_examples=120, stateful_step_count=40, phases=[Phase.generate]
)  # shrinking takes minutes
