"""Orders of events that a run seldom takes, forced by making one process wait for another."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from live import cases, faults
from live.launching import address, launch
from live.test_loop import learn, problem

import paceline
from paceline.comm import protocol
from paceline.comm.allreduce import flat
from paceline.comm.allreduce import generation as group
from paceline.comm.communicator import Communicator
from paceline.comm.server import shard


def wait_for(name):
    deadline = time.monotonic() + 60
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"{name} never happened"
        time.sleep(0.005)


def around(owner, name, before=lambda *arguments: None, after=lambda *arguments: None):
    method = getattr(owner, name)

    def wrapper(*arguments):
        before(*arguments)
        result = method(*arguments)
        after(*arguments)
        return result

    setattr(owner, name, wrapper)


def slow_to_read_the_last_sum():
    """In a led round. A window does not end until every worker has left it."""
    protocol._is_usual = lambda ready, terms: False
    if address() == 0:
        around(group.AllreduceGroup, "rest", after=lambda *_: Path("rested").touch())
    else:
        around(
            group.AllreduceGroup,
            "apply",
            lambda _, u, *rest: u.version == 4 and wait_for("rested"),
        )
    return cases.train("own_optimizer")


def test_a_leader_that_has_left_the_pass_still_holds_the_sum(tmp_path):
    run = launch(tmp_path, slow_to_read_the_last_sum, 2).finished()
    assert not run.events("lost")
    cases.assert_matches_plain(run.results, "own_optimizer")


def woken_during_the_salvage(position, count):
    """The frozen worker wakes as the other redoes its part, and runs until it is out."""
    woken = []

    def wake(*_):
        if Path("fired-1").exists() and salvaging and not woken:
            woken.append(os.kill(int(Path("fired-1").read_text()), signal.SIGCONT))
            wait_for("dissolved")

    salvaging = []
    if address() == 0:
        around(flat.FlatOptimizer, "_salvage", lambda *_: salvaging.append(True))
        around(flat.FlatOptimizer, "_sum", wake)
    else:
        fault = faults.Fault(position, count, "freeze")
        around(
            group.AllreduceGroup,
            "dissolve",
            after=lambda *_: fault.count > 0 or Path("dissolved").touch(),
        )
    result = cases.train("wide")
    assert woken
    return result


@pytest.mark.parametrize(("position", "count"), [("before the update", 3), ("in a chunk", 7)])
def test_a_worker_that_wakes_cannot_spoil_the_salvage(tmp_path, position, count):
    flags = ["--timeout", 3, "--strategy", "sync:balance=false"]
    run = launch(tmp_path, woken_during_the_salvage, 2, *flags, position=position, count=count)
    cases.assert_matches_plain(run.finished().results, "wide")


def backward_waits_for_its_own_gradients():
    """The first layer's gradient is held up until the last layers' has reached the other side."""
    torch.manual_seed(0)
    model, optimizer, loader = problem(count=32, width=600)
    all_reduce = Communicator.all_reduce

    def noting(*arguments):
        steps, future = run.steps, all_reduce(*arguments)
        future.add_done_callback(lambda _: Path(f"arrived-{steps}").touch())
        return future

    Communicator.all_reduce = noting
    around(
        shard.Shard,
        "_stage",
        lambda self, _, push: push.contribution or Path(f"arrived-{self._store.version}").touch(),
    )
    model[0].weight.register_hook(lambda _: wait_for("arrived-1") if run.steps == 1 else None)
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            learn(run, batch)
    return run.steps


@pytest.mark.parametrize("strategy", ["sync", "sync:via=server"])
def test_gradients_leave_while_backward_runs(tmp_path, strategy):
    flags = ["--strategy", strategy]
    run = launch(tmp_path, backward_waits_for_its_own_gradients, 2, *flags, hosts="bc").finished()
    assert run.results == {0: 2, 1: 2}


def server_waits_for_its_own_layers():
    """The server's second stage is held up until a worker has begun to receive the first."""
    from paceline.comm.server.client import ServerExchange

    stages = []

    def hold(*_):
        stages.append(True)
        if len(stages) == 2:
            wait_for("receiving")
            Path("held").touch()

    around(shard.Store, "_step", hold)
    around(
        ServerExchange,
        "_destination",
        lambda _, pull: getattr(pull, "indices", None) and Path("receiving").touch(),
    )
    around(shard.Shard, "_update", after=lambda *_: len(stages) > 1 or os._exit(1))
    return cases.train("wide")


def test_servers_send_layers_as_they_are_updated(tmp_path):
    flags = ["--strategy", "sync:via=server"]
    run = launch(tmp_path, server_waits_for_its_own_layers, 1, *flags, hosts="b").finished()
    assert (tmp_path / "held").exists()
    cases.assert_matches_plain(run.results, "wide")
