from app.scheduling.queue.lanes import AGEING
from tests.support.scheduling import Desk

ONE = {"slots": 1}


def test_a_waiting_call_goes_to_whichever_backend_frees_first():
    desk = Desk(a=ONE, b=ONE)
    _slow, quick, third = desk.ask(), desk.ask(), desk.ask()
    assert third.is_waiting
    desk.finish(quick)
    assert third.on == quick.on


def test_order_is_by_priority_then_client_then_arrival():
    desk = Desk(a=ONE)
    running = desk.ask()
    waiting = {
        "low": desk.ask(client="z", priority="low"),
        "x1": desk.ask(client="x"),
        "x2": desk.ask(client="x"),
        "x3": desk.ask(client="x"),
        "y1": desk.ask(client="y"),
        "y2": desk.ask(client="y", num_ctx=8192),
        "high": desk.ask(client="x", priority="high"),
    }
    assert desk.order_served(running, **waiting) == ["high", "x1", "y1", "x2", "y2", "x3", "low"]


def test_a_retried_call_does_not_go_to_the_back():
    desk = Desk(a=ONE)
    running, other = desk.ask(), desk.ask()
    retried = desk.ask(first_queued_at=desk.now, barred=frozenset("b"))
    assert desk.order_served(running, other=other, retried=retried) == ["retried", "other"]


def test_clients_that_keep_coming_back_do_not_starve_a_backlog():
    desk = Desk(a=ONE)
    running, backlog = desk.ask(), [desk.ask(client="hog") for _ in range(20)]
    chatters = {name: desk.ask(client=name) for name in "xy"}
    seen = set()
    for _ in range(30):
        desk.finish(running)
        (running,) = {each for each in [*backlog, *chatters.values()] if each.lease} - seen
        seen.add(running)
        chatters = {n: desk.ask(client=n) if each.lease else each for n, each in chatters.items()}
    assert sum(bool(each.lease) for each in backlog) == 10


def test_low_calls_get_a_turn_under_endless_high_ones_but_do_not_take_over():
    desk = Desk(a=ONE)
    running, lows = desk.ask(), [desk.ask(priority="low") for _ in range(50)]
    high = desk.ask(priority="high")
    for _ in range(int(10 * AGEING)):
        desk.wait(1)
        desk.finish(running)
        if high.lease:
            running, high = high, desk.ask(priority="high")
        else:
            running = [each for each in lows if each.lease][-1]
    assert sum(bool(each.lease) for each in lows) == 3


def test_a_call_that_cannot_run_blocks_no_other():
    desk = Desk(a=ONE | {"labels": ["gpu"]}, b=ONE)
    blocked = [desk.ask(labels=frozenset(["gpu"]), priority="high") for _ in range(20)]
    assert desk.ask(priority="low").on == "b"
    assert desk.ask("n", backend="a").on == "a", "slots are per model"
    assert [each.on for each in blocked] == ["a"] + [None] * 19


def test_waiting_calls_are_refused_when_the_last_holder_goes_down():
    desk = Desk(a=ONE)
    desk.ask()
    waiting = desk.ask()
    desk.down("a")
    assert waiting.was_refused
    assert desk.scheduler.queued == 0


def test_priorities_hold_when_answers_are_long():
    desk = Desk(a=ONE)
    running = desk.ask()
    calls = {f"{p}{n}": desk.ask(priority=p) for p in ("low", "high") for n in range(10)}
    assert desk.order_served(running, pause=60, **calls)[:10] == [f"high{n}" for n in range(10)]


def test_cancelled_calls_do_not_push_a_client_back():
    desk = Desk(a=ONE)
    running, first = desk.ask(), desk.ask(client="x")
    for cancelled in [desk.ask(client="x") for _ in range(50)]:
        desk.scheduler.withdraw(cancelled.ticket)
    others = {f"y{n}": desk.ask(client="y") for n in range(5)}
    order = desk.order_served(running, first=first, second=desk.ask(client="x"), **others)
    assert order.index("second") <= 3
