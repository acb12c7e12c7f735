"""Prompt caches, loaded models, and models that do not fit together."""

from collections import Counter

import pytest

from app.fleet.problems import fleet_problems
from app.protocol.replies import Usage
from app.protocol.servers import ServerInfo
from tests.support.scheduling import Desk, turns

ONE = {"slots": 1}


def session(name, turn=0):
    return turns(name * 9000, *(f"reply or question {n}" for n in range(2 * turn)))


def newer(strategy="least-inflight", **backends):
    desk = Desk(strategy, **backends)
    for name in backends:
        desk.scheduler.health.server_described(desk[name], ServerInfo(version="0.40.0"), desk.now)
        desk.loaded(name, "m")
    return desk


def test_a_newer_backend_is_believed_to_keep_many_prompts_until_a_reply_says_otherwise():
    desk = newer(a=ONE)
    for name in "uvwx":
        desk.run(messages=session(name))
    sequel = desk.ask(messages=session("v", 1))
    assert sequel.lease.cached_size == 9000
    desk.wait(1)
    desk.scheduler.release(sequel.lease, desk.now, Usage(3000, 10, cached_tokens=4))
    kept = [desk.run(messages=session(name, 2)).lease.cached_size for name in "vu"]
    assert [*map(bool, kept)] == [True, False]


@pytest.mark.parametrize(("client", "bound"), [("", 16), ("another", 2)])
def test_a_free_backend_takes_a_call_that_it_has_cached_within_a_bound(client, bound):
    desk = newer(a=ONE)
    running, overtakings = desk.ask(messages=session("x")), 0
    cold = desk.ask(client=client, messages=session("y"))
    while not cold.lease:
        sequel = desk.ask(messages=session("x", 1))
        desk.finish(running)
        running, overtakings = sequel, overtakings + bool(sequel.lease)
    assert overtakings == bound


def test_a_cached_call_never_overtakes_a_more_urgent_one():
    desk = newer(a=ONE)
    running = desk.ask(messages=session("x"))
    waiting = {"cached": desk.ask(messages=session("x", 1)), "high": desk.ask(priority="high")}
    assert desk.order_served(running, **waiting) == ["high", "cached"]


def test_fastest_waits_for_a_cache_when_that_is_sooner():
    desk = newer("fastest", a=ONE, b=ONE)
    desk.run(0.2, prompt_seconds=3, messages=session("x"), backend="a")
    desk.run(0.2, prompt_seconds=3, messages=session("y"), backend="b")
    running, sequel = desk.ask(backend="a"), desk.ask(messages=session("x", 1))
    assert sequel.is_waiting
    desk.finish(running)
    assert sequel.on == "a"


def test_requests_for_a_title_and_tags_stay_off_the_chats_cache():
    desk = Desk(a=ONE, b=ONE)
    for name in "ab":
        desk.loaded(name, "m")
    chat = desk.run(messages=session("x"), streams=True)
    assert chat.on not in {desk.run(messages=session(task)).on for task in "tuv"}
    assert desk.ask(messages=session("x", 1)).lease.why == "cached"


@pytest.mark.parametrize("strategy", ["least-inflight", "fastest"])
def test_unrelated_prompts_stay_where_a_preload_went(strategy):
    desk = Desk(strategy, a=ONE, b=ONE, c=ONE)
    first = desk.run(0.5, load_seconds=5)
    assert {desk.run(0.5, messages=session(name), streams=True).on for name in "uvwx"} == {first.on}


def test_fastest_measures_the_others_before_it_settles_on_a_slow_one():
    desk, used = Desk("fastest", a=ONE, b=ONE, c=ONE), Counter()
    for _ in range(24):
        asked = desk.ask()
        desk.wait(seconds := 20 if asked.on == "a" else 1)
        desk.finish(asked, seconds, load_seconds=0.5 * asked.lease.is_cold)
        used[asked.on] += 1
    assert used["a"] == 1


@pytest.mark.parametrize(
    ("slow", "rounds", "is_advised"), [(20, 100, True), (20, 20, False), (1.1, 400, False)]
)
def test_status_advises_fastest_only_after_enough_calls_have_lost_much(slow, rounds, is_advised):
    desk = Desk(routing={"hedge": False}, a=ONE, b=ONE)
    for _ in range(rounds):
        pair = [desk.ask(), desk.ask()]
        desk.wait(slow)
        for asked in pair:
            desk.finish(asked, slow if asked.on == "a" else 1)
    advice = [each.text for each in fleet_problems(desk.scheduler, desk.now)]
    assert ["`--strategy fastest`" in each for each in advice] == [True] * is_advised


@pytest.mark.parametrize(("slow", "is_moved"), [(60, True), (1.5, False)])
def test_a_silent_stream_moves_to_a_busy_machine_that_would_begin_far_sooner(slow, is_moved):
    desk = newer(a=ONE, b=ONE)
    desk.run(1, prompt_seconds=1, messages=session("x"), backend="a")
    desk.run(1, prompt_seconds=slow, messages=session("y"), backend="b")
    desk.ask(backend="a")
    stream = desk.ask(messages=session("z"), streams=True)
    desk.wait(0.3)
    assert (stream.on, stream.is_told_to_stop) == ("b", is_moved)


def test_a_reply_that_took_as_long_as_a_cold_one_is_no_cache_hit():
    desk = newer(a=ONE)
    for turn, seconds in enumerate([5, 0.1, 5]):
        desk.run(1, prompt_seconds=seconds, messages=session("x", turn))
    assert desk["a"].runners["m"].cache_hits == 1


def test_turns_weigh_work():
    desk = newer(a=ONE)
    desk.run(1, prompt_seconds=10, messages=session("w"))
    running = desk.ask(client="other")
    waiting = {f"agent{e}": desk.ask(client="agent", messages=session(e * 10)) for e in "xyz"}
    waiting |= {f"chat{n}": desk.ask(client="person") for n in range(5)}
    order = desk.order_served(running, **waiting)
    assert order[-2:] == ["agenty", "agentz"]


@pytest.fixture
def small():
    """One backend, which has been seen to unload `n` for `m`."""
    desk = Desk(a=ONE)
    desk.run(model="n", load_seconds=2)
    desk.run(model="m", load_seconds=2)
    desk.wait(0.1)
    desk.loaded("a", "m")
    return desk


@pytest.mark.parametrize(("waiting", "longest_run"), [(30, 24), (1, 2)])
def test_models_that_do_not_fit_together_take_turns_in_bounded_runs(small, waiting, longest_run):
    calls = [small.ask(model) for model in "m" * 40 + "n" * waiting]
    order = ""
    while running := [each for each in calls if each.lease in small["a"].leases]:
        (asked,) = running
        order += asked.lease.runner.model
        small.wait(1 + 2 * asked.lease.is_cold)
        small.finish(asked, 1, load_seconds=2 * asked.lease.is_cold)
    assert len(order) == len(calls)
    assert longest_run - 2 <= order.index("n") <= longest_run + 1
    assert order.count("mn") <= 2


def test_a_chat_displaces_the_low_run_of_a_model_that_does_not_fit_beside_its_own(small):
    low, backlog = small.ask(priority="low"), small.ask(priority="low")
    chat = small.ask("n")
    small.wait(1.1)
    assert low.is_told_to_stop
    small.scheduler.release(low.lease, small.now)
    assert (chat.on, backlog.on) == ("a", None)


def test_models_that_are_later_seen_together_run_together(small):
    small.loaded("a", "m", "n")
    assert [small.ask(model).on for model in "mn"] == ["a", "a"]


@pytest.mark.parametrize(
    ("sign", "refills"),
    [("none", [1, 0, 1]), ("listed", [1, 1, 1]), ("speaks", [1, 1, 1]), ("leaves", [1, 1, 1])],
)
def test_a_backlog_lets_its_model_go_idle_for_a_load_that_may_be_waiting_for_room(sign, refills):
    desk = Desk(a={"slots": 2})
    desk.run(load_seconds=1)
    backlog, other, seen = [desk.ask() for _ in range(9)], desk.ask("n"), []
    for pause, running in zip((0.5, 5, 1), backlog, strict=False):
        desk.wait(pause)
        waiting = desk.scheduler.queued
        desk.finish(running)
        seen.append(waiting - desk.scheduler.queued)
        if len(seen) == 1 and sign == "listed":
            desk.loaded("a", "m", "n")
        if len(seen) == 1 and sign == "speaks":
            desk.token(other)
        if len(seen) == 1 and sign == "leaves":
            desk.scheduler.release(other.lease, desk.now)
    assert seen == refills


def test_a_wait_for_room_is_not_taken_for_the_time_to_load():
    desk = Desk("fastest", a=ONE, b=ONE)
    running, other = desk.ask("n", backend="a"), desk.ask(backend="a")
    desk.wait(60)
    desk.finish(running)
    desk.finish(other, 1, load_seconds=59)
    for _ in range(12):
        desk.ask()
    assert desk["b"].leases


def test_a_clients_users_take_turns_within_its_share():
    desk = Desk(a=ONE)
    running = desk.ask(client="other")
    waiting = {f"ann{n}": desk.ask(client="webui", user="ann") for n in range(3)}
    waiting |= {f"other{n}": desk.ask(client="other") for n in range(3)}
    waiting |= {name: desk.ask(client="webui", user=name) for name in ("bob", "cy")}
    order = desk.order_served(running, **waiting)
    assert [each for each in order if "other" not in each] == ["ann0", "bob", "cy", "ann1", "ann2"]
    assert [index for index, each in enumerate(order) if "other" in each] == [1, 3, 5]


def test_calls_that_differ_only_in_their_context_share_a_lane():
    desk = Desk(a=ONE)
    for context in range(1, 50):
        desk.ask(num_ctx=context)
    assert len(desk.scheduler.queues["m"].lanes) == 1
