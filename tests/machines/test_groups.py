"""A group whose processes are on several machines."""

import signal

import pytest

from benchmarks import network
from paceline.parallel.splits import as_split

SPLIT = "--parallel pipeline:cut=even,micro_batches=2"


def test_a_group_across_machines_loses_one_and_takes_the_next(world):
    head = world.head(f"-n 2 --max-restarts 0 {SPLIT}")
    world.goes_on(head)
    lead = world.join("b", head)
    lead.says("worker 1, process 0 runs here")
    follower = world.join("c", head)
    head.says("worker 1 has joined")
    world.goes_on(head)

    follower.signal(signal.SIGKILL)
    assert follower.finish() == -signal.SIGKILL
    head.says("worker 1 is lost")
    successor = world.join("d", head, 2)  # its second process never gets a partner
    head.says("worker 1 has joined", times=2)
    world.ends_as_plain(head, lead, successor)
    assert lead.err.count("worker 1, process 0 runs here") == 2
    assert "worker 1, process 1 runs here" in successor.err
    assert "worker 2, process 0 runs here" in successor.err


def test_a_lone_group_across_machines_goes_back_when_one_is_told_to_leave(world):
    head = world.head(f"-n 1 --min-workers 2 {SPLIT}")
    first = world.join("b", head)
    world.goes_on(head)
    first.signal(signal.SIGTERM)
    assert first.finish() == 128 + signal.SIGTERM
    head.says("resuming at step")
    world.ends_as_plain(head, world.join("c", head))
    assert world.events("resumed")[0]["steps"] == world.events("checkpoint")[0]["steps"] > 0


def test_groups_span_real_addresses_beside_a_head_on_a_wildcard(world):
    """The head holds the first lead, and the other machine its follower and a whole group."""
    if not network.possible():
        pytest.skip("needs root, network namespaces and iproute2")
    with network.spokes(1) as (centre, spokes):
        head = world.head(f"-n 1 --min-workers 4 {SPLIT}", "0.0.0.0", NAMESPACE=centre)
        (name,) = spokes
        agent = world.join("b", head, 3, NAMESPACE=name)
        world.ends_as_plain(head, agent)
    assert not world.events("lost")


def splits(world):
    return [as_split(e["parallel"]).stages for e in world.events("start")]


def lose_the_follower(world, **options):
    flags = f"-n 1 --timeout 5 --max-restarts 0 --checkpoint-every 4steps {SPLIT}"
    head = world.head(flags, **options)
    first = world.join("b", head)
    world.goes_on(head, "checkpoint")
    first.signal(signal.SIGKILL)
    head.says("no machine has come, so the model is placed anew on 1 process")
    return head


def test_a_lone_group_is_placed_anew_on_what_is_left_and_grows_again(world):
    head = lose_the_follower(world)
    world.goes_on(head)
    second = world.join("c", head)
    head.says("a machine has come, so the model is placed anew on 2 processes")
    head.says("resuming at step", times=3)
    world.ends_as_plain(head, second)
    assert splits(world) == [2, 1, 2]


def test_a_lone_group_that_does_not_fit_on_what_is_left_waits_for_a_machine(world):
    head = lose_the_follower(world, files={"needs two": ""})
    head.says("the run waits for a machine, as it fails on fewer")
    world.ends_as_plain(head, world.join("c", head))
    assert splits(world) == [2, 2]
