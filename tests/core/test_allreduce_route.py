"""Groups and rounds, in the orders that a random run seldom or never takes."""

import pytest
from core.script import Script

from paceline.coordinator import messages as m
from paceline.coordinator import rounds
from paceline.coordinator.link_costs import SET_ASIDE
from paceline.coordinator.pauses import Paused, Resume


def in_a_round(**script):
    return Script("sync", **script).join().begin().form()


def finish_round(script):
    for worker in script.live:
        script.hand_over(worker)
    attempt = script.got(0, rounds.Reduce)[-1].attempt
    for host in script.group.hosts:
        script.say(host[0], rounds.Reduced(script.group.generation, attempt))


def test_a_share_that_comes_back_after_a_break_is_not_lent_again():
    script = in_a_round(workers=4)
    script.hand_over(2)
    script.kill(3)  # the regrouping holds the pass open
    script.say(0, m.End(stop=False))
    script.kill(2)
    script.hand_over(1)
    script.form()
    assert [script.got(worker, m.Grant)[-1].span for worker in (0, 1)] == [None, None]
    [epoch] = [event for event in script.events if event["event"] == "epoch"]
    assert (epoch["samples"], epoch["dropped"]) == (0, {"epoch ended early": 48})


@pytest.mark.parametrize(
    ("gpus", "nccl", "hosts"),
    [
        ((None, None, None), False, [[0, 2], [1]]),
        (("x", "y", "z"), True, [[0], [1], [2]]),
        (("x", "y", "x"), False, [[0, 2], [1]]),
    ],
)
def test_nccl_needs_a_gpu_for_each_worker(gpus, nccl, hosts):
    group = in_a_round(workers=3, hosts="aba", gpus=gpus).group
    assert (group.nccl, group.hosts) == (nccl, hosts)


def test_a_worker_without_a_gpu_does_not_take_the_others_off_nccl():
    script = in_a_round(workers=3, hosts="aba", gpus=("x", "y", None))
    assert (script.group.nccl, script.group.gpus) == (False, [0, 1])
    assert script.group.hosts == [[0], [1], [2]]
    script.kill(2)
    assert script.group.nccl and not script.group.gpus and script.group.reconnect
    assert [text.partition("through ")[2] for text in script.remarks if "GPUs" in text] == [
        "NCCL, and reach worker 2 through host memory",
        "NCCL",
    ]


def in_a_window(sizes=(16,) * 20, **script):
    script = Script("sync", **script).join().begin(sizes).form()
    finish_round(script)
    return script


def headers(script, batch):
    spans = [spans for each in script.got(0, rounds.Window) for spans in each.rounds][batch - 1]
    made = [m.Contribution(w, s.size, float(s.size), 1.0, [0], {}) for w, s in spans.items()]
    ready = [rounds.GradientReady(each, {}, False) for each in made]
    return [rounds.RoundHeader(each, False, False, None) for each in ready]


def test_only_the_first_round_of_a_pass_is_led():
    script = in_a_window(hosts="ab")
    for version in range(2, 21):
        planned = sum(len(window.rounds) for window in script.got(1, rounds.Window))
        assert 1 + planned >= min(version + 1, 20), "a worker would have to wait"
        script.say(0, rounds.Stepped(version, [headers(script, version - 1)]))
    for worker in (0, 1):
        script.say(worker, rounds.Stepped(20, [], left=True))
    assert [len(script.got(1, kind)) for kind in (rounds.Reduce, rounds.Apply)] == [1, 1]
    assert [(g.span, g.steps) for g in script.got(1, m.Grant)] == [((0, 8, 16), 0), (None, 20)]


def test_an_update_that_only_a_lost_worker_has_made_is_made_again():
    script = in_a_window(workers=3, hosts="abc")
    script.say(0, rounds.Stepped(2, [headers(script, 1)]))
    script.kill(0)
    for worker in (1, 2):
        script.say(worker, rounds.Stepped(1, [], left=True, holding=True, answers=True))
    assert script.got(1, rounds.Settle) == [rounds.Settle(1, [])]
    assert script.coordinator.steps == 1


def test_a_survivor_that_is_behind_gets_the_headers_of_one_that_is_ahead():
    script = in_a_window(workers=3, hosts="abc")
    script.kill(0)
    made = headers(script, 1)
    script.say(1, rounds.Stepped(1, [], left=True, holding=True, answers=True))
    script.say(2, rounds.Stepped(2, [made], left=True, answers=True))
    assert [script.got(w, rounds.Settle)[0].headers for w in (1, 2)] == [made, []]
    assert script.coordinator.steps == 2


def test_an_amended_gradient_ends_overlap():
    script = in_a_window(hosts="ab")
    for worker in (0, 1):
        script.say(worker, rounds.Stepped(1, [], left=True, holding=True))
        script.hand_over(worker, amended=not worker)
    for leader in (0, 1):
        script.say(leader, rounds.Reduced(script.group.generation, 2))
    assert [window.terms.overlap for window in script.got(0, rounds.Window)] == [True, False]
    assert "worker 0 changed a gradient" in script.remarks[0]


def test_an_entry_names_partly_touched_tensors_and_the_first_workers_integers():
    script = in_a_round()
    script.hand_over(1, touched=[0, 2], exact={5: b"one", 6: b"one"})
    script.hand_over(0, touched=[0], exact={5: b"zero"})
    [entry] = script.got(0, rounds.Apply)
    assert (entry.touched, entry.partial) == ([0, 2], {2: 8.0})
    assert entry.exact == {5: b"zero", 6: b"one"}


def test_connections_are_kept_from_pass_to_pass():
    script = Script("sync", hosts="ab").join().begin([16]).form()
    finish_round(script)
    for worker in (0, 1):
        script.say(worker, m.End(stop=False))
    script.begin()
    assert [group.reconnect for group in script.got(0, rounds.Regroup)] == [True, False]


def test_leaders_hear_what_is_published_in_this_generation():
    script = Script("sync", workers=3, hosts="aab").join().begin()
    entry = rounds.Publish(script.group.generation, "key", b"value")
    script.say(2, rounds.Publish(entry.generation - 1, "key", b"stale"))
    script.say(2, entry)
    assert [script.got(worker, rounds.Publish) for worker in range(3)] == [[entry], [], [entry]]


def test_a_host_without_shared_memory_falls_back_to_tcp():
    script = Script("sync", workers=4, hosts="aabb").join().begin()
    script.say(1, rounds.Offer(script.group.generation, None, True, failure="no memfd"))
    assert script.group.hosts == [[0], [1], [2, 3]]
    assert "fall back to TCP: no memfd" in script.remarks[0]


def test_a_segment_that_cannot_be_opened_is_tried_twice():
    script = Script("sync").join().begin()
    for hosts in ([[0, 1]], [[0], [1]]):
        script.say(1, rounds.Formed(script.group.generation, sharing_failure="denied"))
        assert script.group.hosts == hosts


def test_links_that_were_given_up_for_a_later_group_push_nobody_out():
    script = in_a_round(workers=4, hosts="abcd")
    script.kill(3)
    given_up = rounds.Formed(script.group.generation - 1, None, "given up", unreachable=[1, 2])
    script.say(0, given_up)
    assert script.live == [0, 1, 2]
    script.say(0, rounds.Formed(script.group.generation, None, "no link", unreachable=[2]))
    assert script.live == [0, 1]


def test_a_loop_over_local_data_waits_for_a_worker_that_has_been_set_aside():
    script = Script("sync", hosts="ab").join().begin([16]).form()
    finish_round(script)
    script.say(0, m.End(stop=False))
    script.coordinator._pause_control.link_costs.aside[1] = 1000.0
    script.coordinator.lose(1, SET_ASIDE, script.now)
    script.say(1, m.Hello(1, {}, script.settings, script.sites[1], life=1))
    script.wait(1, beating=[0, 1])
    assert len(script.got(1, m.Welcome)) == 1
    script.say(0, m.Arrive("pass", {}, plan=m.Plan(None, 1, [0])))
    script.form().wait(1, beating=[0, 1])
    assert script.got(0, m.Grant)[-1].pause and script.got(1, m.Welcome)[-1].late
    script.say(0, Paused())
    assert not script.got(0, Resume)


def test_workers_that_cannot_reach_each_other_are_told_to_use_servers():
    script = Script("sync", hosts="ab").join().begin()
    for _ in range(3):
        assert script.coordinator.outcome is None
        script.say(1, rounds.Formed(script.group.generation, network_failure="refused"))
    assert "worker 1: refused" in script.failure and "sync:via=server" in script.failure
