"""Whose fault a failure was."""

import pytest

from app.protocol.faults import Fault
from tests.support.scheduling import Desk

MANY = {"slots": 100}


@pytest.fixture
def desk():
    return Desk(a=MANY, b=MANY)


def call(desk, fault, fails_on, succeeds_on=None, model="m"):
    """Returns the names of the backends that the call ejects."""
    pending = [e for name in fails_on for e in desk.fail(desk.ask(model, backend=name), fault)]
    winner = succeeds_on and desk.run(backend=succeeds_on).lease
    ejected = desk.scheduler.health.call_ended(pending, winner, desk.now)
    return "".join(backend.name for backend in ejected)


@pytest.mark.parametrize(
    ("fault", "fails_on", "succeeds_on", "ejects"),
    [
        (Fault.UNEXPLAINED, "a", "b", ""),
        (Fault.BROKEN, "a", "b", "a"),
        (Fault.BROKEN, "aaaa", "b", "a"),
        (Fault.BROKEN, "a", None, "a"),
        (Fault.BROKEN, "ab", None, ""),
        (Fault.UNEXPLAINED, "a", None, ""),
        (Fault.UNEXPLAINED, "a", "a", ""),
        (Fault.CRASH, "a", "b", ""),
        (Fault.LOAD, "a", "b", ""),
        (Fault.BUSY, "a", "b", ""),
    ],
)
def test_the_third_call_ejects_only_a_backend_at_fault(desk, fault, fails_on, succeeds_on, ejects):
    assert [call(desk, fault, fails_on, succeeds_on) for _ in range(3)] == ["", "", ejects]


@pytest.mark.parametrize("fault", [Fault.UNEXPLAINED, Fault.GARBAGE])
def test_unknown_errors_eject_a_backend_only_if_none_of_its_models_works(desk, fault):
    desk.run(model="n", backend="a")
    assert [call(desk, fault, "a", "b") for _ in range(9)] == [""] * 9
    assert [desk.ask().on, desk.ask().on, desk.ask("n").on] == ["b", "b", "a"]
    assert [call(desk, fault, "a", "b", model) for model in "nmn"] == ["", "", "a"]


def test_a_success_in_between_starts_the_count_again(desk):
    for _ in range(3):
        assert [call(desk, Fault.BROKEN, "a", "b") for _ in range(2)] == ["", ""]
        desk.run(backend="a")


@pytest.mark.parametrize(
    ("fault", "seconds"), [(Fault.CRASH, 15), (Fault.LOAD, 15), (Fault.BUSY, 1)]
)
def test_a_models_failure_keeps_only_that_model_away_and_only_for_a_time(desk, fault, seconds):
    winner = desk.run(backend="b").lease
    pending = desk.fail(desk.ask(backend="a"), fault)
    desk.scheduler.health.call_ended(pending, winner, desk.now)
    desk.wait(seconds - 0.1)
    assert [desk.ask().on, desk.ask().on, desk.ask("n").on] == ["b", "b", "a"]
    desk.wait(0.2)
    assert desk.ask().on == "a"


def test_a_runner_is_passed_over_while_three_of_its_failures_await_a_verdict(desk):
    pending = [desk.fail(desk.ask(backend="a"), Fault.UNEXPLAINED) for _ in range(3)]
    assert {desk.ask().on for _ in range(4)} == {"b"}
    desk.scheduler.health.call_ended(pending[0], None, desk.now)
    assert desk.ask().on == "a"


@pytest.mark.parametrize(
    ("peer_answers", "pinned", "is_avoided"),
    [(True, False, True), (False, False, False), (True, True, False)],
)
def test_callers_who_give_up_count_only_while_a_peer_answers(peer_answers, pinned, is_avoided):
    desk = Desk(a=MANY, b=MANY | {"tier": 1})
    for _ in range(3):
        asked = desk.ask(backend="a" if pinned else None)
        desk.wait(1)
        desk.scheduler.health.caller_gave_up(asked.lease, desk.now)
        desk.scheduler.release(asked.lease, desk.now)
        if peer_answers:
            desk.run(backend="b")
    assert desk.ask().on == ("b" if is_avoided else "a")
    assert desk["a"].health.state(desk.now) == "up"
