"""Hogwild's route: the workers find one memory, and nobody leaves it while another writes."""

import pytest
from core.checks import check_run_state, dropped
from core.harness import run
from core.script import Script

from paceline.coordinator import messages as m
from paceline.coordinator.rounds import Applied, Formed, Handle, Offer

FORMING = ["got Regroup", "offered", "got Roster", "formed"]


def formed(workers=2, sizes=(4,)):
    script = Script("hogwild", workers).join().begin(sizes)
    script.say(0, Offer(1, Handle(1, 1, b""), False))
    for worker in script.live:
        script.say(worker, Formed(1))
    return script


@pytest.mark.parametrize("position", [*FORMING, "got Update", "stepping"])
@pytest.mark.parametrize("time", [1, 2])
def test_the_worker_that_makes_the_memory_may_die_anywhere_and_its_successor_too(position, time):
    for seed in range(3):
        deaths = {0: (position, time), 1: (FORMING[seed % 4], 2)}
        cluster = run(seed, strategy="hogwild", deaths=deaths, sizes=(2,) * 12, passes=3)
        assert cluster.died == {worker: where for worker, (where, _) in deaths.items()}
        check_run_state(cluster)
        assert not dropped(cluster)


@pytest.mark.parametrize("dies", [False, True])
def test_the_pass_stays_open_until_the_last_step_is_made(dies):
    script = formed()
    script.say(0, m.Contribution(0, 4, 4.0, 1.0, [0], {}))
    assert script.got(0, m.Update) and not script.got(1, m.Update) and not script.got(1, m.Grant)
    if dies:
        script.kill(0)
    else:
        script.say(0, Applied())
    assert [grant.span for grant in script.got(1, m.Grant)] == [None]


def test_a_worker_that_breaks_gets_its_last_grant_before_it_may_rest():
    script = formed(sizes=(4, 4))
    script.say(1, m.Contribution(1, 4, 4.0, 1.0, [0], {}))
    script.say(0, m.End(stop=False))
    script.say(1, Applied())
    assert [type(said) for to, said in script.sent if to == 0][-2:] == [m.Grant, m.Rest]


def test_several_machines_are_refused():
    assert run(strategy="hogwild", hosts="aaab").failure.startswith("hogwild needs all its workers")


def test_memory_that_cannot_be_made_ends_the_run():
    script = Script("hogwild").join().begin()
    script.say(0, Offer(1, None, False, "there is no room."))
    assert script.failure.startswith("hogwild cannot run: there is no room.")


def test_memory_that_cannot_be_opened_is_tried_twice():
    script = Script("hogwild").join().begin()
    for generation in (1, 2):
        assert script.coordinator.outcome is None
        script.say(0, Offer(generation, Handle(1, 1, b""), False))
        script.say(1, Formed(generation, sharing_failure="permission denied"))
    assert script.failure.startswith("hogwild cannot run: permission denied.")
