"""When an attempt has waited too long, on a fake clock and with the default settings."""

import pytest

from app.protocol.faults import Fault
from app.relay.call import ClientGone
from app.relay.outcomes import Why
from app.relay.retries import TargetState
from app.relay.watchdog import Activity, Watchdog
from app.scheduling.demand import Constraints
from app.settings import Settings, SettingsRef
from tests.support.scheduling import Desk


class Watched:
    """An attempt on backend a."""

    reason = None

    def __init__(self, desk, is_lookup=False, time_limit=None):
        self.desk, self.asked = desk, desk.ask(backend="a", takes_slot=not is_lookup)
        targets = [TargetState("m", Constraints("m"), False)]
        self.activity = Activity(self.asked.lease, is_lookup, targets, time_limit)
        self.activity.scope = self
        self._watchdog = Watchdog(desk.scheduler, SettingsRef(Settings()))
        self._watchdog.watch(self.activity)
        desk.scheduler.health.responded(desk["a"], desk.now)

    def interrupt(self, reason):
        assert self.reason is None
        self.reason = reason

    def token(self):
        self.desk.token(self.asked)
        self.activity.steps += 1
        return self.after(0)

    def after(self, seconds):
        self.desk.wait(seconds)
        self._watchdog.inspect(self.desk.now)
        return self.reason


@pytest.fixture
def desk():
    return Desk(a={}, b={})


def test_a_slow_start_is_left_alone_until_first_byte(desk):
    attempt = Watched(desk)
    assert attempt.after(1799) is None
    assert attempt.after(2).status == 504


@pytest.mark.parametrize("others_answer", [True, False])
def test_never_beginning_counts_against_a_backend_only_if_others_answer(desk, others_answer):
    for _ in range(3):
        attempt = Watched(desk)
        if others_answer:
            desk.run(backend="b")
        assert attempt.after(1801).status == 504
        desk.scheduler.release(attempt.asked.lease, desk.now)
    assert desk["a"].health.state(desk.now) == ("ejected" if others_answer else "up")


def test_each_token_restarts_the_stall_timeout(desk):
    attempt = Watched(desk)
    for _ in range(10):
        attempt.token()
        assert attempt.after(299) is None
    assert attempt.after(2).fault is Fault.BROKEN


def test_silence_while_writing_is_the_clients_doing(desk):
    (attempt := Watched(desk)).token()
    attempt.activity.is_writing = True
    desk.down("a")
    assert attempt.after(299) is None
    assert isinstance(attempt.after(2), ClientGone)


def test_a_time_limit_ends_even_a_stream_that_moves(desk):
    attempt = Watched(desk, time_limit=5)
    assert [attempt.after(4), attempt.token()] == [None, None]
    desk.wait(2)
    assert attempt.token().fault is Fault.LATE


def test_a_backend_that_fails_probes_is_frozen_only_once_its_requests_are_silent_too(desk):
    attempt = Watched(desk)
    desk.down("a")
    for _ in range(5):
        assert [attempt.after(9), attempt.token()] == [None, None]
    assert attempt.after(11).fault is Fault.FROZEN


def test_a_request_stays_on_a_frozen_backend_until_another_can_take_it(desk):
    attempt = Watched(desk)
    desk.down("a")
    desk.down("b")
    assert attempt.after(60) is None
    desk.up("b")
    assert attempt.after(1).fault is Fault.FROZEN


def test_a_look_up_moves_after_one_probe_timeout(desk):
    attempt = Watched(desk, is_lookup=True)
    assert attempt.after(1.9) is None
    assert attempt.after(0.2).fault is Fault.FROZEN


def test_a_request_sent_ahead_gives_way_when_its_fallback_is_due_and_has_room(desk):
    busy = [desk.ask(backend="a"), desk.ask("n", backend="a"), desk.ask("n", backend="b")]
    attempt = Watched(desk)
    attempt.activity.fallbacks = [TargetState("n", Constraints("n"), True)]
    attempt.activity.fallback_due = desk.now + 5
    assert attempt.after(6) is None
    desk.finish(busy[2])
    assert attempt.after(1).why is Why.FALLBACK_DUE


@pytest.mark.parametrize("passes_probes", [True, False])
def test_a_tool_call_may_be_as_silent_as_a_first_byte_while_probes_pass(desk, passes_probes):
    (attempt := Watched(desk)).token()
    attempt.activity.may_go_silent = True
    assert attempt.after(1799) is None
    if passes_probes:
        assert attempt.after(2).status == 504
        assert desk["a"].health.state(desk.now) == "up"
    else:
        desk.down("a")
        assert attempt.after(0.5).fault is Fault.BROKEN
