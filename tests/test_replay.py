"""The machine model, and the replay on traffic that is made up here."""

from random import Random

import pytest

from replay.measure import BALANCERS
from replay.rows import CHAT, CPU, LARGE, MAC
from replay.traffic import Traces
from simulator.timing import Hardware, Job, Model, Text, TimedMachine

PLAIN = Hardware("plain", 12, writes=100, reads=1000, loads=1, slots=2)


def run(machine, *jobs):
    """Returns the seconds that each took."""
    ended = {}
    for job in jobs:
        while machine.next_event < job.sent:
            machine.advance(machine.next_event)
        machine.send(job)
    while len(ended) < len(jobs):
        ended |= dict.fromkeys(machine.advance(now := machine.next_event)[1], now)
    return [ended[job] - job.sent for job in jobs]


def job(sent, name="a", tokens=1000, model=CHAT):
    return Job(model, Text(tokens, (name,)), 100, sent)


@pytest.mark.parametrize(
    ("second", "seconds"),
    [(job(10), 1), (job(10, "b"), 2), (job(400), 7), (job(10, model=Model("large", 9)), 11)],
    ids=["cached", "another prompt", "expired", "another model"],
)
def test_a_machine_loads_reads_and_writes(second, seconds):
    machine = TimedMachine(PLAIN)
    assert run(machine, job(0)) == pytest.approx([7], rel=0.03)
    assert run(machine, second) == pytest.approx([seconds], rel=0.03)
    assert [*machine.processes] == [second.model.name]


def test_slots_slow_each_other():
    run(machine := TimedMachine(PLAIN), job(0))
    assert run(machine, job(10, "b", 1), job(10, "c", 1)) == pytest.approx([1.2, 1.2], rel=0.03)


def test_every_balancer_answers_everything_and_knowing_the_machines_pays(tmp_path):
    random = Random(1)
    rows = [
        f"2023-11-16 18:{n // 6:02}:{n % 6}0,{random.randint(200, 4000)},{random.randint(20, 300)}"
        for n in range(200)
    ]
    (tmp_path / "azure-conv.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])
    )
    asks, totals = Traces(tmp_path, random).chats(1, CHAT), {}
    for name, balancer in BALANCERS.items():
        calls = balancer([CPU, MAC, LARGE], asks).run()
        assert len(calls) == 200
        assert all(each.arrived < each.first_token <= each.ended for each in calls)
        totals[name] = sum(each.ended - each.arrived for each in calls)
    assert (
        max(totals["fastest"], totals["fastest /v1"], totals["informed"]) < totals["leastconn"] / 2
    )
