import time
from datetime import datetime

import pytest
from pydantic import ValidationError

from app.settings import Settings
from app.settings.hours import parse_hours


@pytest.fixture
def berlin(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield lambda text: datetime.fromisoformat(text).timestamp()
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("moment", "is_open", "boundary"),
    [
        ("2027-01-04 17:59", False, "2027-01-04 18:00"),
        ("2027-01-05 07:59", True, "2027-01-05 08:00"),
        ("2027-01-08 20:00", True, "2027-01-11 00:00"),
        ("2027-01-11 03:00", False, "2027-01-11 18:00"),
    ],
)
def test_a_night_belongs_to_the_day_on_which_it_starts(berlin, moment, is_open, boundary):
    hours = parse_hours(["Mon-Fri 18:00-08:00", "Sat,Sun"])
    assert hours.include(berlin(moment)) == is_open
    assert hours.next_boundary(berlin(moment)) == berlin(boundary)


@pytest.mark.parametrize(("evening", "length"), [("2027-03-27", 7), ("2027-10-30", 9)])
def test_a_night_in_which_the_clocks_change_ends_by_the_wall_clock(berlin, evening, length):
    start = berlin(f"{evening} 22:00")
    assert parse_hours("22:00-06:00").next_boundary(start) == start + length * 3600


@pytest.mark.parametrize(
    "spelling",
    [
        "fri-mon 9:00-24:00",
        "Friday \u2013 Monday  09:00 \u2013 00:00",
        "Sat, Sun,Mon,FRI\u00a09:00-0:00",
    ],
)
def test_hours_as_people_write_them(spelling):
    assert parse_hours(spelling) == parse_hours(["Mon,Fri-Sun 09:00-24:00"])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"hours": []}, "expected a list"),
        ({"hours": ["Mo 1:00-2:00"]}, "'mo' is not a day"),
        ({"hours": ["Mon 6pm-8am"]}, "is not days, times or both"),
        ({"hours": ["25:00-26:00"]}, "is not days, times or both"),
        ({"hours": ["08:00-08:00"]}, "starts when it ends"),
        ({"wake": {"mac": "aa:bb:cc"}}, "is not a MAC address"),
        ({"wake": {"timeout": "1m"}}, "one of mac, url and command"),
        ({"wake": {"command": "ssh desk true"}}, "a list of words"),
        ({"wake": {"url": "desk/on"}}, "starts with http"),
        ({"sleep": {"command": ["true"]}}, "sleep needs wake"),
    ],
)
def test_a_mistake_is_named(entry, cause):
    with pytest.raises(ValidationError, match=cause):
        Settings(backends=[{"url": "desk"} | entry])


def test_an_owner_of_a_backend_that_is_not_there_is_a_mistake():
    with pytest.raises(ValidationError, match="ana owns 'dsek', but the backends are desk"):
        Settings(
            backends=[{"url": "desk", "name": "desk"}],
            clients=[{"name": "ana", "key": "k", "owns": ["dsek"]}],
        )
