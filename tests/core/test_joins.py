"""Orders of events around a join that are too rare to leave to the seeds."""

import pytest
from core.script import Script

from paceline.coordinator import messages as m
from paceline.coordinator import rounds
from paceline.coordinator.pauses import (
    Answer,
    Brief,
    Invite,
    JoinRequest,
    Missed,
    Paused,
    Resume,
    StateRequest,
)
from paceline.coordinator.routes import gossip


def come_back(script, rank, life=1):
    script.say(rank, m.Hello(rank, {}, script.settings, script.sites[rank], life=life))


def test_a_founders_successor_is_not_dismissed_in_its_place():
    script = Script()
    come_back(script, 1)
    script.join()
    assert not script.got(1, m.Dismiss) and script.got(1, m.Welcome)[0].late


def test_a_join_is_finished_though_the_local_data_ends_meanwhile():
    script = Script().join()
    for worker in (0, 1):
        script.say(worker, m.Arrive("pass", {}, plan=m.Plan(None, 0, [0])))
    script.say(-1, m.Contribution(0, 0, 0.0, 1.0, [], {}, exhausted=True))
    come_back(script, 2, life=0)
    script.say(2, JoinRequest(""))
    script.say(-1, m.Contribution(1, 4, 4.0, 1.0, [0], {}))
    for address in (0, 1, -1):
        script.say(address, Paused())
    assert script.got(0, Brief)
    script.kill(1)
    script.say(0, m.Parts({}))
    assert script.got(2, Invite) and not script.got(0, Resume)


def test_servers_are_told_which_life_a_grant_is_for():
    script = Script().join().begin()
    script.kill(1)
    come_back(script, 1)
    script.say(1, JoinRequest(""))
    for _ in range(2):
        script.say(-1, m.Contribution(0, 16, 16.0, 1.0, [0], {}))
    for address in (0, -1):
        script.say(address, Paused())
    script.say(0, m.Parts({}))
    script.say(1, m.Arrive("pass", {}))
    script.say(-1, m.Contribution(0, 16, 16.0, 1.0, [0], {}))
    assert [said.life for said in script.got(-1, m.Release) if said.worker == 1] == [0, 1]


def invite(script, rank):
    come_back(script, rank, life=0)
    script.say(rank, JoinRequest("", early=True))
    script.say(0, Answer(script.got(0, StateRequest)[-1].number, {}))
    assert script.got(rank, Invite)


def push(script, worker):
    script.say(worker, m.Contribution(worker, 16, 16.0, 1.0, [0], {}))
    script.say(worker, rounds.Applied())


def test_nobody_waits_for_a_peer_that_has_yet_to_listen():
    script = Script("gossip", workers=1).join().begin([16] * 5)
    script.say(0, gossip.Listening(("", 0)))
    for rank in (1, 2):
        invite(script, rank)
        script.say(rank, m.Arrive("pass", {}))
    script.say(1, gossip.Listening(("", 1)))
    assert script.got(0, gossip.PeerList)[-1].endpoints.keys() == {0, 1}
    assert not script.got(2, gossip.PeerList)
    for worker in (0, 0, 0, 1):
        push(script, worker)
    assert [update.peer for update in script.got(0, m.Update)] == [1, 1, 1]
    script.kill(2)
    push(script, 0)
    assert script.got(0, gossip.Gather)


def test_a_joiner_is_turned_back_from_shared_memory_that_is_being_left():
    script = Script("hogwild", workers=1).join().begin([16] * 5)
    script.say(0, rounds.Formed(script.group.generation))
    invite(script, 1)
    come_back(script, 2, life=0)
    script.say(2, JoinRequest(""))
    push(script, 0)
    assert script.got(0, m.Grant)[-1].pause
    script.say(1, m.Arrive("pass", {}))
    assert script.got(1, Missed) and script.live == [0]


def invited_in_a_pause(between=0, parts=None):
    """The timeout is 10 s, and the script takes `between` before its first loop."""
    script = Script(workers=1).join()
    script.wait(between, (0, -1))
    script.begin()
    come_back(script, 1, life=0)
    script.say(1, JoinRequest(""))
    script.say(-1, m.Contribution(0, 16, 16.0, 1.0, [0], {}))
    for address in (0, -1):
        script.say(address, Paused())
    script.say(0, m.Parts(parts or {}))
    assert script.got(1, Invite)
    return script


@pytest.mark.parametrize(
    ("between", "size", "seconds"), [(0, 0, 40), (100, 0, 240), (0, 2_500_000, 60)]
)
def test_the_others_do_not_wait_for_ever_for_a_joiner_that_only_beats(between, size, seconds):
    script = invited_in_a_pause(between, {"model": [bytes(size)]})
    script.wait(seconds, (0, 1, -1))
    assert not script.got(0, Resume)
    script.wait(1, (0, 1, -1))
    assert script.got(0, Resume) and script.got(1, m.Dismiss)
    assert f"did not reach their loop in {seconds} s" in script.remarks[-1]
    script.say(1, m.Arrive("pass", {}))
    assert script.live == [0]


def test_neither_a_coordinators_absence_nor_time_as_a_member_counts_against_a_joiner():
    script = invited_in_a_pause()
    script.now += 1000
    script.wait(1, (0, 1, -1))
    script.say(1, m.Arrive("pass", {}))
    script.wait(100, (0, 1, -1))
    assert script.live == [0, 1]
