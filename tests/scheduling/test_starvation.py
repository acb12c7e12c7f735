"""No call waits for ever, or beside a backend that could take it."""

from dataclasses import replace
from functools import partial

import pytest

from app.protocol.servers import ServerInfo
from app.settings import BackendSettings, Settings
from tests.support.scheduling import Desk, listing

ONE = {"slots": 1}


def holds_one(desk, name):
    """It is seen to unload `n` for `m`."""
    desk.run(model="n", load_seconds=2, backend=name)
    desk.run(model="m", load_seconds=2, backend=name)
    desk.wait(0.1)
    desk.loaded(name, "m")
    assert desk[name].memory.min_overflow_bytes


def keep_busy(desk, streams, newcomer):
    """Each of `streams` makes calls, and always has one running and one waiting."""
    calls = [[ask(), ask()] for ask in streams]
    waiter = newcomer()
    for _ in range(1800):
        desk.wait(1)
        for ask, own in zip(streams, calls, strict=True):
            if own[0].lease:
                desk.finish(own.pop(0), 1)
                own.append(ask())
        if waiter.lease:
            break
    return waiter


def test_a_third_model_gets_its_turn_where_two_fit_together():
    desk = Desk(a=ONE)
    desk.scheduler.installed_listed(desk["a"], listing("m", "n", "o"), desk.now)
    for model in "om":
        desk.run(model=model, load_seconds=2)
    desk.loaded("a", "o", "m")
    desk.run(model="n", load_seconds=2)
    desk.wait(0.1)
    desk.loaded("a", "m", "n")
    assert desk["a"].memory.min_overflow_bytes == 300
    streams = [lambda: desk.ask("m"), lambda: desk.ask("n")]
    assert keep_busy(desk, streams, lambda: desk.ask("o", priority="high")).on == "a"


def test_a_call_that_only_one_backend_suits_gets_its_turn_there():
    desk = Desk(a=ONE | {"labels": ["private"]}, b=ONE)
    holds_one(desk, "a")
    streams = [partial(desk.ask, "m", backend="a"), partial(desk.ask, "n", backend="b")]
    private = partial(desk.ask, "n", labels=frozenset(["private"]))
    assert keep_busy(desk, streams, private).on == "a"


@pytest.mark.parametrize("why", ["pinned", "draining"])
def test_an_idle_backend_is_not_spared_a_load_for_a_copy_that_cannot_take_the_call(why):
    desk = Desk(a=ONE, b=ONE)
    holds_one(desk, "a")
    desk.run(0.5, model="n", backend="b", load_seconds=2)
    desk.ask("n", backend="b")  # a long answer
    if why == "draining":
        desk.scheduler.set_draining(desk["b"], True, desk.now)
    call = desk.ask("n", **{"backend": "a"} if why == "pinned" else {})
    desk.wait(600)
    assert call.on == "a"


def test_a_model_that_keeps_reloading_does_not_keep_another_out():
    desk = Desk(a=ONE)
    holds_one(desk, "a")
    contexts = iter([4096, 8192] * 2000)
    streams = [lambda: desk.ask("m", num_ctx=next(contexts))]
    assert keep_busy(desk, streams, lambda: desk.ask("n")).on == "a"


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("strategy", ["least-inflight", "weighted"])
def test_a_router_that_holds_one_model_serves_the_other_too(strategy, slots):
    desk = Desk(strategy, a={"slots": slots})
    desk.scheduler.health.server_described(desk["a"], ServerInfo(max_models=1), desk.now)
    models = {name: replace(info, size=1) for name, info in listing("m", "n").items()}
    desk.scheduler.installed_listed(desk["a"], models, desk.now)
    desk.loaded("a", "m")
    assert keep_busy(desk, [lambda: desk.ask("m")] * slots, lambda: desk.ask("n")).on == "a"


def test_a_slot_that_is_freed_by_preempting_a_rival_goes_to_the_call_that_claimed_it():
    desk = Desk(a=ONE, b=ONE)
    holds_one(desk, "a")
    desk.run(60, model="n", backend="b")
    desk.ask("n", backend="b")
    lows = [desk.ask("m", priority="low", backend="a") for _ in range(20)]
    chat, stopped = desk.ask("n"), 0
    for _ in range(20):
        desk.wait(0.1)
        for each in [e for e in lows if e.is_told_to_stop and e.lease in desk["a"].leases]:
            desk.scheduler.release(each.lease, desk.now)
            stopped += 1
    assert (stopped, chat.on) == (1, "a")


def test_a_queued_call_with_num_ctx_takes_an_idle_backend_that_fits_it():
    desk = Desk(small=ONE, large=ONE, laptop=ONE | {"max_context": 8192})
    for name, default in {"small": 4096, "large": 32768, "laptop": 4096}.items():
        desk.scheduler.estimates.context_remembered(desk[name].runners["m"], default, desk.now)
    first, second, third = (desk.ask(num_ctx=32768, min_context=32768) for _ in range(3))
    assert {first.on, second.on, third.on} == {"small", "large", None}
    desk.finish(first if first.on == "small" else second)
    desk.wait(60)
    assert third.on == "small"


def test_a_call_that_was_once_preempted_is_not_hedged_onto_a_drained_backend():
    desk = Desk(a=ONE, b=ONE)
    desk.run(20, backend="a")
    desk.run(1, backend="b")
    urgent, resumed = desk.ask(), desk.ask(priority="low", preempted_on="b")
    desk.scheduler.set_draining(desk["b"], True, desk.now)
    desk.finish(urgent)
    assert (urgent.on, resumed.on, len(desk["b"].leases)) == ("b", "a", 0)  # safe to switch off
    desk.wait(1)
    assert not desk["b"].leases


def test_a_load_whose_model_was_unlisted_for_a_moment_is_forgotten():
    desk = Desk(a={"slots": 4})
    running, loading = desk.ask("m"), desk.ask("n")
    desk.scheduler.installed_listed(desk["a"], listing("m"), desk.now)
    desk.scheduler.installed_listed(desk["a"], listing("m", "n"), desk.now)
    desk.scheduler.release(loading.lease, desk.now)  # it fails, or its client leaves
    desk.finish(running)
    desk.wait(3600)
    desk.loaded("a", "m")
    assert [desk.ask().on for _ in range(4)] == ["a"] * 4


def test_a_call_waits_for_a_new_backends_first_probe():
    desk = Desk(a=ONE)
    desk.scheduler.configure([BackendSettings(name="b", url="b")], Settings(), desk.now)
    call = desk.ask()
    desk.scheduler.installed_listed(desk["b"], listing("m"), desk.now)
    desk.up("b")
    assert call.on == "b"
