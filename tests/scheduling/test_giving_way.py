"""Pre-emption, and copies of slow requests."""

import pytest

from tests.support.scheduling import Desk

ONE = {"slots": 1}


def measured(strategy="least-inflight", routing=None, **seconds):
    """Each backend has one slot, and has given an answer in that many seconds."""
    desk = Desk(strategy, routing, **dict.fromkeys(seconds, ONE))
    for name, each in seconds.items():
        desk.run(each, backend=name)
    return desk


def test_low_work_gives_way_to_a_chat_that_was_sent_ahead_on_a_wrong_forecast():
    (desk := Desk(a={})).run(0.1)
    low, chat = desk.ask(priority="low"), desk.ask()
    desk.wait(0.5)
    assert (chat.lease.queued_upstream, low.is_told_to_stop) == (True, False)
    desk.wait(0.5)
    assert (low.is_told_to_stop, chat.is_told_to_stop) == (True, False)


def test_the_low_work_that_loses_least_gives_way_at_once():
    desk = measured(a=9, b=9)
    old = desk.ask(priority="low")
    desk.wait(3)
    young, backlog, chat = desk.ask(priority="low"), desk.ask(priority="low"), desk.ask()
    desk.wait(0.1)
    assert (old.is_told_to_stop, young.is_told_to_stop) == (False, True)
    desk.scheduler.release(young.lease, desk.now)
    assert (chat.on, backlog.on) == (young.on, None)


def test_a_stream_loses_less_than_a_younger_request_that_would_start_again():
    desk = measured(a=9, b=9)
    desk.token(stream := desk.ask(priority="low"))
    desk.wait(3)
    whole = desk.ask(priority="low")
    desk.wait(1)
    desk.ask()
    assert (stream.is_told_to_stop, whole.is_told_to_stop) == (True, False)


def test_low_work_that_will_soon_end_is_left_alone_until_it_does_not():
    desk = measured(a=0.5)
    low, _ = desk.ask(priority="low"), desk.ask()
    desk.wait(0.4)
    assert not low.is_told_to_stop
    desk.wait(0.7)
    assert low.is_told_to_stop


@pytest.mark.parametrize(
    "spared", ["normal", "often displaced", "cannot resume", "switched off", "low waits"]
)
def test_what_never_gives_way(spared):
    desk = measured(routing={"preempt": spared != "switched off"}, a=9)
    running = desk.ask(
        priority="normal" if spared == "normal" else "low",
        may_be_preempted=spared != "often displaced",
    )
    running.is_stoppable = spared != "cannot resume"
    desk.ask(priority="low" if spared == "low waits" else "high")
    desk.wait(5)
    assert not running.is_told_to_stop


def test_low_work_that_was_sent_ahead_leaves_too_and_the_chat_is_not_sent_behind_it():
    desk = Desk(a={})
    running, ahead, chat = desk.ask(priority="low"), desk.ask(priority="low"), desk.ask()
    assert (running.is_told_to_stop, ahead.is_told_to_stop, chat.on) == (True, True, None)


def test_low_work_is_not_sent_ahead_while_it_could_beat_a_chat_to_the_slot():
    desk = Desk(a={})
    chat, low = desk.ask(), desk.ask(priority="low")
    assert (chat.on, low.on) == ("a", None)
    desk.token(chat)
    desk.wait(0.1)
    assert low.lease.queued_upstream


def test_an_idle_backend_races_a_far_slower_one_and_gives_way_to_a_new_request():
    desk = measured(a=20, b=1)
    fast, slow = desk.ask(), desk.ask()
    desk.wait(1)
    assert (slow.on, slow.copy) == ("a", None)
    desk.finish(fast)
    desk.wait(0.1)
    assert (slow.copy.on, slow.copy.lease.why) == ("b", "hedge")
    newcomer = desk.ask()
    assert slow.copy.is_told_to_stop
    desk.scheduler.release(slow.copy.lease, desk.now)
    assert newcomer.on == "b"


def test_a_backend_of_unknown_speed_is_raced_once_it_is_late():
    (desk := Desk(a=ONE, b=ONE)).loaded("a", "m")
    desk.run(2, backend="b")
    unknown = desk.ask(tried=frozenset("b"))
    unknown.lease.demand.constraints = unknown.lease.demand.constraints._replace(tried=frozenset())
    desk.wait(2)
    assert unknown.copy is None
    desk.wait(1)
    assert unknown.copy.on == "b"


@pytest.mark.parametrize(
    ("strategy", "routing", "a_takes", "asking"),
    [
        ("least-inflight", {}, 1.2, {}),
        ("least-inflight", {"hedge": False}, 20, {}),
        ("least-inflight", {}, 20, {"backend": "a"}),
        ("least-inflight", {}, 20, {"streams": True}),
        ("weighted", {}, 20, {}),
    ],
)
def test_what_is_never_raced(strategy, routing, a_takes, asking):
    desk = measured(strategy, routing, a=a_takes, b=1)
    other, slow = desk.ask(backend="b"), desk.ask(**asking)
    desk.finish(other)
    for _ in range(30):
        desk.wait(1)
    assert (slow.on, slow.copy, slow.is_told_to_stop) == ("a", None, False)


def test_under_fastest_a_slow_stream_moves():
    (desk := Desk("fastest", a=ONE, b=ONE)).loaded("a", "m")
    slow = desk.ask(streams=True)
    desk.run(0.1, backend="b")
    for _ in range(4):
        desk.token(slow)
        desk.wait(0.2)
    assert (slow.on, slow.is_told_to_stop, slow.copy) == ("a", True, None)


@pytest.mark.parametrize("others", [1, 2])
def test_a_copy_needs_only_a_free_slot(others):
    desk = Desk(a=ONE, b={"slots": 2})
    desk.run(20, backend="a")
    desk.run(1, backend="b")
    for _ in range(others):
        desk.ask(backend="b")
    slow = desk.ask()
    desk.wait(1)
    assert (slow.on, bool(slow.copy)) == ("a", others == 1)


def test_copies_have_a_budget():
    desk, copies = measured(a=20, b=1), 0
    for _ in range(30):
        other, slow = desk.ask(backend="b"), desk.ask()
        desk.scheduler.release(other.lease, desk.now)
        desk.wait(1)
        copies += bool(slow.copy)
        for each in filter(None, (slow.copy, slow)):
            desk.scheduler.release(each.lease, desk.now)
    assert copies == 10


def stream_on(desk, name):
    """As if the strategy had put it there."""
    stream = desk.ask(streams=True, backend=name)
    stream.lease.demand.constraints = stream.lease.demand.constraints._replace(backend=None)
    return stream


@pytest.mark.parametrize("strategy", ["least-inflight", "fastest"])
def test_a_stream_leaves_a_load_that_is_long_overdue_and_the_next_load_gets_longer(strategy):
    desk = Desk(strategy, a=ONE, b=ONE)
    for _ in range(20):
        desk.run(5, prompt_seconds=0.1, load_seconds=0.1, backend="a")

    def try_b():
        trial = stream_on(desk, "b")
        desk.wait(20)
        return trial

    first = try_b()
    assert first.is_told_to_stop
    desk.scheduler.release(first.lease, desk.now)
    desk.scheduler.estimates.was_too_slow(first.lease, desk.now)
    desk.loaded("b")
    assert not try_b().is_told_to_stop


def test_a_stream_is_not_moved_for_a_pause_while_a_neighbours_prompt_was_read():
    desk = Desk("fastest", a={"slots": 2}, b={"slots": 2})
    for name in "ab":
        desk.run(5, prompt_seconds=0.1, backend=name)
    desk.ask(backend="a")
    stream = stream_on(desk, "a")
    for _ in range(4):
        desk.token(stream)
        desk.wait(0.5)
    assert not stream.is_told_to_stop
