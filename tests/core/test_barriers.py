"""Between passes: who leads, whose state holds, and what is refused."""

import pytest
from core.harness import run
from core.script import Script

from paceline.coordinator import messages as m
from paceline.coordinator.pauses import Handoff

ROUTES = pytest.mark.parametrize("strategy", ["sync", "async"])
EVERYTHING = ("model", "groups", "keep")


def agreed_states(cluster):
    assert cluster.failure is None
    states = cluster.survivors[0].states
    assert all(worker.states == states for worker in cluster.survivors)
    assert all(shard.state.items() <= states["exit"].items() for shard in cluster.shards)
    return states


@ROUTES
def test_what_the_main_worker_sets_applies_everywhere(strategy):
    cluster = run(strategy=strategy)
    assert [worker.led for worker in cluster.workers] == [[0, 1, 2], [], [], []]
    assert agreed_states(cluster)[1] == {"model": "initial 0", "groups": "1 by 0", "keep": "1 by 0"}


@ROUTES
@pytest.mark.parametrize(
    "death",
    [
        ("start", 1),
        ("before join", 1),
        ("at join", 1),
        ("got Share", 1),
        ("got Proceed", 1),
        ("got Rest", 2),
        ("before pass", 2),
        ("at pass", 2),
        ("got Share", 3),
        ("computing", 1),
        ("before exit", 1),
        ("at exit", 1),
        ("got Share", 4),
        ("saving", 1),
    ],
    ids=str,
)
def test_a_successor_takes_over_wherever_the_main_worker_dies(strategy, death):
    for seed in range(3):
        cluster = run(seed, strategy=strategy, deaths={0: death}, edits=EVERYTHING, sizes=(8,) * 4)
        assert cluster.died == {0: death[0]}
        states = agreed_states(cluster)
        # No barrier's code was left out.
        assert [states[point]["groups"][0] for point in (0, 1, "exit")] == ["0", "1", "2"]
        assert [worker.is_main for worker in cluster.survivors] == [True, False, False]


def test_a_successor_may_die_too():
    deaths = {0: ("got Rest", 2), 1: ("before pass", 2), 2: ("saving", 1)}
    cluster = run(strategy="async", deaths=deaths)
    assert cluster.died.keys() == {0, 1, 2}
    assert agreed_states(cluster)[1]["keep"] == "1 by 2"
    assert cluster.workers[3].is_main


@ROUTES
def test_a_death_while_state_is_being_copied_harms_nobody(strategy):
    script = Script(strategy)
    for address in script.live + script.servers:
        script.hello(address)
    for address in script.live + script.servers:
        script.say(address, m.Arrive("join", {"model": "other" if address == 1 else "same"}))
    assert script.got(0, m.Share) == [m.Share(["model"])]
    script.kill(1)
    script.say(0, m.Parts({"model": [b"late"]}))
    script.begin()
    assert [(each.main, each.stopped) for each in script.got(0, m.Proceed)] == [(0, False)] * 2


@ROUTES
@pytest.mark.parametrize("quitter", [0, 2])
def test_one_worker_leaving_the_block_ends_the_run_for_all(strategy, quitter):
    cluster = run(strategy=strategy, passes=3, quits={quitter: 1})
    assert len(cluster.recorded("epoch")) == 1
    newest = f"{cluster.workers[0].led[-1]} by 0"
    assert agreed_states(cluster)["exit"] == {
        "model": "initial 0",
        "groups": newest,
        "keep": newest,
    }


@pytest.mark.parametrize("arrives", [False, True])
def test_a_lost_workers_handoff_comes_before_the_next_barrier_or_never(arrives):
    """Later it would overwrite the newer `keep=` of the successor."""
    script = Script("async").join().begin()
    script.say(0, Handoff([b"old"]))
    for worker in (0, 1):
        script.say(worker, m.End(stop=False))
    if arrives:
        script.say(0, m.Arrive("pass", {}, plan=m.Plan([16], 1, [1])))
    script.kill(0)
    assert len(script.got(1, Handoff)) == (not arrives)
    script.begin().say(1, m.End(stop=False))
    assert len(script.got(1, m.Rest)) == 3 and len(script.got(1, Handoff)) == (not arrives)


def test_the_others_leave_only_after_the_main_worker():
    script = Script("sync").join()
    for worker in (0, 1):
        script.say(worker, m.Arrive("exit", {}))
    assert [len(script.got(worker, m.Proceed)) for worker in (0, 1)] == [2, 1]
    script.say(0, m.Left())
    assert script.got(1, m.Proceed)[-1] == m.Proceed(0, stopped=True)
    script.kill(1)
    assert script.failure is None


def test_a_differing_model_is_refused_by_name():
    script = Script()
    for address, shapes in ((0, "3x4"), (1, "3x4"), (-1, "3x5")):
        script.hello(address, optimizer="SGD", shapes=shapes)
    assert script.failure.startswith("worker 0 and server 0 differ in shapes: 3x4 against 3x5.")
    assert all(script.got(a, m.Message) == [m.Dismiss(script.failure)] for a in (0, 1, -1))


def test_a_differing_dataset_is_refused_by_name():
    script = Script().join()
    plan = m.Plan([4], 0, [1])
    script.say(0, m.Arrive("pass", {}, plan=plan))
    script.say(1, m.Arrive("pass", {}, plan=plan, traits={"subset": "ab12"}))
    assert "worker 0 and worker 1 differ in subset: absent against ab12" in script.failure
