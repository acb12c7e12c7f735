import pytest

from app.protocol.replies import Usage
from app.protocol.servers import ServerInfo
from tests.support.scheduling import Desk


def serve(desk, true_slots, seconds, rounds, timings=True):
    """Keeps a backlog on backend a, which runs `true_slots` of its requests in each round."""
    calls = [desk.ask() for _ in range(rounds * true_slots + 9)]
    for _ in range(rounds):
        running = [each for each in calls if each.lease in desk["a"].leases][:true_slots]
        desk.wait(seconds)
        for asked in running:
            desk.finish(asked, seconds if timings else None)


@pytest.fixture
def desk():
    (desk := Desk(a={})).loaded("a", "m")
    return desk


def test_one_request_goes_ahead_and_only_when_no_slot_is_free():
    desk = Desk(a={}, b={})
    calls = [desk.ask() for _ in range(5)]
    assert [each.lease and each.lease.queued_upstream for each in calls] == [
        False,
        False,
        True,
        True,
        None,
    ]


@pytest.mark.parametrize("true_slots", [1, 3, 8])
def test_overlapping_replies_reveal_the_count_and_then_long_answers_get_none_ahead(
    desk, true_slots
):
    serve(desk, true_slots, seconds=5, rounds=16)
    assert desk.slots("a") == (true_slots, "learned")
    assert len(desk["a"].leases) == true_slots


@pytest.mark.parametrize(
    ("slots", "seconds", "work_first", "ahead"),
    [
        (4, 0.08, 0.05, 4),
        (1, 0.3, 0.05, 1),
        (1, 0.01, 0.05, 3),
        (4, 5, 0.05, 0),
        (1, 0.15, 0.001, 0),
    ],
)
def test_as_many_go_ahead_as_the_work_before_the_slot_needs(
    desk, slots, seconds, work_first, ahead
):
    desk.scheduler.estimates.slots_tested(desk["a"].runners["m"], slots, True, desk.now)
    desk.run(seconds, load_seconds=work_first)
    assert sum(bool(desk.ask().lease) for _ in range(20)) == slots + ahead


def test_trials_end_even_when_answers_are_short(desk):
    serve(desk, 1, seconds=0.15, rounds=10)
    assert (desk.slots("a"), len(desk["a"].leases)) == ((1, "learned"), 1)


def test_replies_that_are_read_late_do_not_look_simultaneous(desk):
    first, second = desk.ask(), desk.ask()
    desk.wait(60)
    for asked, total in ((first, 1), (second, 2)):
        usage = Usage(total_seconds=total, answer_seconds=1)
        desk.scheduler.release(asked.lease, desk.now, usage)
    assert desk.slots("a")[0] == 1


def test_streams_that_produce_tokens_together_reveal_slots_before_any_ends(desk):
    calls = [desk.ask() for _ in range(9)]
    for _ in range(20):
        for asked in [each for each in calls if each.lease][:4]:
            desk.token(asked)
    assert desk.slots("a")[0] == 4


def test_a_trial_that_speaks_before_the_request_it_follows_still_reveals_its_slot(desk):
    first, trial = desk.ask(), desk.ask()
    for asked in [trial, first] * 5:
        desk.token(asked)
    assert desk.slots("a")[0] == 2


def test_one_stream_after_another_reveals_nothing(desk):
    first, second = desk.ask(), desk.ask()
    for asked in [first] * 9 + [second, first] + [second] * 9:  # one token of the first was late
        desk.token(asked)
    assert desk.slots("a")[0] == 1


def test_a_backlog_with_no_sign_asks_for_a_probe(desk):
    serve(desk, 4, seconds=5, rounds=4, timings=False)
    assert desk.slot_tests == [desk["a"].runners["m"]]
    assert not desk["a"].leases


def test_the_count_is_relearned_once_the_model_has_been_unloaded(desk):
    serve(desk, 3, seconds=5, rounds=12)
    desk.loaded("a")
    assert desk.slots("a") == (1, "learning")


@pytest.mark.parametrize(
    ("still_streams", "version", "slots"), [(True, "", 4), (False, "", 1), (True, "0.40.0", 1)]
)
def test_the_count_outlasts_failed_probes_unless_the_server_may_have_restarted(
    desk, still_streams, version, slots
):
    desk.scheduler.estimates.slots_tested(desk["a"].runners["m"], 4, True, desk.now)
    desk.token(stream := desk.ask(streams=True))
    desk.down("a")
    if not still_streams:
        desk.scheduler.release(stream.lease, desk.now)
    desk.scheduler.health.server_described(desk["a"], ServerInfo(version=version), desk.now)
    assert desk.slots("a")[0] == slots


def test_a_configured_count_is_a_hard_cap():
    desk = Desk(a={"slots": 2})
    serve(desk, 8, seconds=0.1, rounds=5)
    assert len(desk["a"].leases) == 2
