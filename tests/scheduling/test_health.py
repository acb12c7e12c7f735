from app.protocol.faults import Fault
from app.protocol.requests import LoadOptions
from app.scheduling.health.state import BackendHealth
from app.settings.schema import HealthSettings
from tests.support.scheduling import Desk

MANY = {"slots": 100}


def eject(desk, name):
    health = desk[name].health
    while not health.record_failure("fails", desk.now, desk.now):
        pass
    return health.ejected_until - desk.now


def test_fall_and_rise_count_probes_in_a_row():
    health, settings = BackendHealth(), HealthSettings(fall=2, rise=2)
    states = []
    for passed in (1, 0, 1, 0, 0, 1, 0, 1, 1):
        if passed:
            health.probe_passed(settings, 0)
        elif health.probe_failed(settings):
            health.mark_down("is off")
        states.append(int(health.is_reachable))
    assert states == [1, 1, 1, 1, 0, 0, 0, 0, 1]


def test_each_ejection_is_longer_up_to_a_cap_and_good_behaviour_is_forgiven():
    desk, lengths = Desk(a={}), []
    for pause in (0, 0, 0, 0, 0, 0, 3600, 0):
        lengths.append(eject(desk, "a"))
        desk.wait(lengths[-1] + pause)
    assert lengths == [10, 20, 40, 80, 160, 300, 300, 10]


def test_late_failures_of_the_same_outage_do_not_lengthen_it():
    desk = Desk(a={})
    began = desk.now
    desk.wait(eject(desk, "a") + 1)
    assert not desk["a"].health.record_failure("fails", began, desk.now)


def test_an_ejected_backend_is_used_only_as_the_last_holder_and_is_readmitted_gradually():
    desk = Desk(a=MANY, b=MANY)
    length = eject(desk, "a")
    assert {desk.ask().on for _ in range(20)} == {"b"}
    assert desk.run(backend="a").on == "a"
    desk.wait(length)
    shares = []
    for _ in range(5):
        on_a = [asked for asked in (desk.ask() for _ in range(12)) if asked.on == "a"]
        shares.append(len(on_a))
        for asked in on_a:
            desk.finish(asked)
    assert shares == [1, 2, 4, 8, 12]


def test_a_context_that_does_not_fit_keeps_no_other_request_away():
    desk = Desk(a=MANY, b=MANY)
    desk["a"].runners["m"].penalties.avoid(LoadOptions(10**6), desk.now)
    assert {desk.ask(num_ctx=10**6).on for _ in range(4)} == {"b"}
    assert desk.ask().on == "a"


def test_failures_whose_calls_end_long_after_it_has_recovered_eject_nothing():
    desk = Desk(a=MANY, b=MANY)
    failures = [desk.fail(desk.ask(backend="a"), Fault.BROKEN) for _ in range(3)]
    desk.run(backend="a")
    winner = desk.run(120, backend="b").lease
    assert not any(desk.scheduler.health.call_ended(each, winner, desk.now) for each in failures)
