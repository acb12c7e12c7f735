from collections import Counter

import pytest

from app.protocol.requests import LoadOptions
from app.protocol.servers import ServerInfo
from tests.support.scheduling import Desk, turns

ONE, MANY = {"slots": 1}, {"slots": 100}
LONG = "word " * 3000


def warm_desk(strategy="least-inflight", **backends):
    desk = Desk(strategy, **backends)
    for name in backends:
        desk.loaded(name, "m")
    return desk


def test_the_fewest_in_flight_over_all_models_wins():
    desk = warm_desk(a=MANY, b=MANY)
    desk.ask("n", backend="a")
    assert desk.ask().lease.why == "least-inflight"
    assert len(desk["b"].leases) == 1


def test_ties_take_turns_even_for_one_repeated_question():
    desk = warm_desk(a=ONE, b=ONE, c=ONE)
    assert [desk.run(messages=turns("hi")).on for _ in range(6)] == list("abcabc")


def test_weights_scale_the_load():
    desk = Desk(a=MANY | {"weight": 0.6}, b=MANY | {"weight": 0.4})
    assert Counter(desk.ask().on for _ in range(50)) == {"a": 30, "b": 20}


@pytest.mark.parametrize("strategy", ["least-inflight", "fastest", "weighted"])
def test_a_higher_tier_is_used_only_while_the_lower_is_full_or_down(strategy):
    desk = warm_desk(strategy, spare=MANY | {"tier": 1}, main={"slots": 2})
    assert {desk.run().on for _ in range(4)} == {"main"}
    held = [desk.ask() for _ in range(3)]
    assert [each.on for each in held] == ["main", "main", "spare"]
    desk.finish(held[0])
    desk.down("main")
    assert desk.ask().on == "spare"


@pytest.mark.parametrize("strategy", ["least-inflight", "fastest"])
def test_conversations_return_to_their_caches_and_others_keep_off_them(strategy):
    desk = warm_desk(strategy, a=ONE, b=ONE, c=ONE)
    histories = {name: [name + LONG] for name in "xy"}
    homes = {name: desk.run(messages=turns(*texts)).on for name, texts in histories.items()}
    for turn in range(5):
        assert desk.run(messages=turns(f"unrelated {turn}")).on not in homes.values()
        for name in "yx":
            histories[name] += ["answer", f"question {turn}"]
            asked = desk.run(messages=turns(*histories[name]))
            assert (asked.on, asked.lease.why) == (homes[name], "cached")


def test_the_least_recently_used_cache_gives_way():
    desk = warm_desk(a=ONE, b=ONE)
    old, _ = (desk.run(messages=turns(name, "answer", "more")) for name in "xy")
    assert desk.run(messages=turns("z", "answer", "more")).on == old.on


@pytest.mark.parametrize("strategy", ["least-inflight", "fastest"])
def test_a_shared_system_prompt_counts_as_cached_where_it_is_and_holds_nothing_up(strategy):
    desk = warm_desk(strategy, a=ONE, b=ONE)
    rows = [turns(f"row {n:02}", system=LONG) for n in range(20)]
    assert {desk.run(messages=row).on for row in rows[:10]} == {"a"}
    assert {desk.ask(messages=row).on for row in rows[10:]} == {"a", "b", None}


@pytest.mark.parametrize("strategy", ["least-inflight", "fastest"])
def test_requests_go_where_their_context_size_is_loaded(strategy):
    desk = Desk(strategy, a=ONE, b=ONE)
    desk.loaded("a", "m", context=4096)
    desk.loaded("b", "m", context=32768)
    for size in (32768, 4096, 4096, 32768, 32768, 4096):
        asked = desk.run(num_ctx=size)
        assert (asked.on, asked.lease.is_cold) == ("a" if size == 4096 else "b", False)


def test_a_load_goes_where_it_evicts_nothing():
    desk = Desk(a=ONE, b=ONE)
    desk.loaded("a", "n")
    asked = desk.ask()
    assert (asked.on, asked.lease.why) == ("b", "evicts-nothing")


def test_weighted_gives_exact_shares_and_waits_for_whose_turn_it_is():
    desk = Desk("weighted", a=ONE | {"weight": 0.6}, b=ONE | {"weight": 0.4})
    calls = [desk.ask() for _ in range(500)]
    while desk["a"].leases or desk["b"].leases:
        lease = next(iter(desk["b"].leases or desk["a"].leases))  # b is much the faster
        desk.scheduler.release(lease, desk.now)
    assert Counter(each.on for each in calls) == {"a": 300, "b": 200}


def test_a_backend_that_was_down_does_not_catch_up_on_its_share():
    desk = Desk("weighted", a=ONE, b=ONE)
    desk.down("b")
    assert {desk.run().on for _ in range(10)} == {"a"}
    desk.up("b")
    assert Counter(desk.run().on for _ in range(10)) == {"a": 5, "b": 5}


def test_fastest_waits_for_a_quick_machine_until_the_backlog_needs_the_slow_one():
    desk = warm_desk("fastest", quick=ONE, slow=ONE)
    desk.run(1, backend="quick")
    desk.run(10, backend="slow")
    assert [desk.ask().on, desk.ask().on] == ["quick", None]
    for _ in range(12):
        desk.ask()
    assert len(desk["slow"].leases) == 1


def test_a_newcomer_does_not_queue_behind_a_backlog_that_waits_for_the_quick_machine():
    desk = warm_desk("fastest", quick=ONE, slow=ONE)
    desk.run(1, backend="quick")
    desk.run(10, backend="slow")
    backlog = [desk.ask(client="hog") for _ in range(14)]
    assert desk["slow"].leases
    chat = desk.ask(client="person")
    for running in backlog[:3]:
        if chat.is_waiting:
            desk.finish(running)
    assert chat.on == "quick"


@pytest.mark.parametrize(("busy_for", "goes_to"), [(15, None), (25, "b")])
def test_fastest_takes_a_chat_from_its_cache_only_for_a_clear_gain(busy_for, goes_to):
    desk = warm_desk("fastest", a=ONE, b=ONE)
    desk["a"].runners["m"].caches.expect_ram_cache(True)
    desk.run(0.1, prompt_seconds=10, messages=turns("y" * len(LONG)), backend="b")
    desk.run(0.1, prompt_seconds=10, messages=turns(LONG), backend="a")
    desk.ask(messages=turns("x" * (len(LONG) * busy_for // 10)), backend="a")
    assert desk.ask(messages=turns(LONG, "Yes", "Go on")).on == goes_to


def test_fastest_loads_a_second_copy_only_when_the_backlog_pays_for_it():
    desk = Desk("fastest", a=ONE, b=ONE)
    desk.run(1, load_seconds=20, backend="b")
    desk.wait(600)
    desk.loaded("b")
    assert desk.run(1, load_seconds=20).on == "a"
    for _ in range(5):
        desk.ask()
    assert not desk["b"].leases
    for _ in range(20):
        desk.ask()
    assert [lease.why for lease in desk["b"].leases] == ["worth-loading"]


def test_fastest_waits_for_a_loaded_model_but_not_for_ever():
    desk = Desk("fastest", a=ONE, b=ONE)
    desk.run(1, load_seconds=20)
    _never_ends, second = desk.ask(), desk.ask()
    desk.wait(5)
    assert second.is_waiting
    desk.wait(35)
    assert second.on == "b"


@pytest.mark.parametrize(
    ("version", "engine", "options", "reloads"),
    [
        ("0.40.0", "ggml", LoadOptions(None, (("shift", 0),)), True),
        ("0.40.0", "ggml", LoadOptions(None, (("draft_num_predict", 4),)), True),
        ("0.24.0", "ggml", LoadOptions(None, (("shift", 0),)), False),
        ("0.40.0", "mlx", LoadOptions(8192, (("num_gpu", 1),)), False),
        ("0.40.0", "mlx", LoadOptions(None, (("shift", 0),)), True),
    ],
)
def test_which_options_reload_depends_on_the_server(version, engine, options, reloads):
    desk = Desk(a={})
    desk.scheduler.health.server_described(desk["a"], ServerInfo(version=version), desk.now)
    desk["a"].runners["m"].info.entry["runner"] = engine
    desk.run()
    assert desk["a"].runners["m"].is_loaded_for(options) != reloads
