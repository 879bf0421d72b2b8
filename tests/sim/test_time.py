"""Virtual time against closed forms."""

from functools import partial

import pytest
import torch
from live import cases
from live.test_loop import learn
from pytest import approx
from sim.simulating import cluster, machines, simulate
from torch import nn

import paceline
from paceline.cluster.description import Delay, NetworkLink

BYTES = 2 * 8 * 8 * 8  # two equal tensors


def train(batches=12, epochs=1):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)).double()
    loader = cases.shuffled(cases.points(16 * batches))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with paceline.join(model, optimizer, evaluate=lambda model: {"one": 1}) as run:
        for _ in run.epochs(epochs):
            for batch in run.batches(loader):
                learn(run, batch)
    return run.steps


def link(seconds=None, latency=0.0):
    """One over which the model takes so many seconds."""
    return NetworkLink(seconds and BYTES / seconds, latency)


EQUAL, SERVED = "sync:balance=false", "sync:balance=false,via=server"
FAR, NARROW = link(latency=0.1), link(0.5)
TIMES = {
    "compute": (machines(1, compute=0.25), "sync", 12 * 0.25),
    "a split batch": (machines(4), "sync", 12 / 4),
    "whole batches": (machines(4), "async", 12 / 4),
    "the slowest sets the pace": (cluster({}, {"speed": 0.25}), EQUAL, 12 * 4 / 2),
    "nobody waits": (cluster({}, {"speed": 2.0}), "async", 12 / 3),
    "a delay for each lease": (machines(4, delay=Delay.constant(0.5)), EQUAL, 12 * 0.75),
    "latency": (machines(1, link(latency=0.2), link=FAR), "async", 12 * 1.6 + 0.3),
    "a worker's link": (machines(4, link=NARROW), SERVED, 12 * (0.25 + 2 * 0.5)),
    # The pushes of a round queue up from the moment that the first worker is done.
    "the server's link": (machines(4, NARROW), SERVED, 12 * (0.5 + 0.25 + 4 * 0.5) + 3 * 0.5),
    "allreduce": (machines(4, link=NARROW), EQUAL, 12 * (0.25 + 0.5 * 2 * 3 / 4)),
    # Any two hosts are 0.2 s apart. So small a gradient goes to all with the headers.
    "allreduce, far apart": (machines(4, link=FAR), EQUAL, 12 * (0.25 + 0.2)),
    "a ring": (machines(4, link=FAR), f"{EQUAL},algorithm=ring", 12 * (0.25 + 7 * 0.2)),
    "one host": (machines(4, link=link(9.0, 9.0), host="a"), EQUAL, 12 / 4),
    "inner steps": (machines(2, link=FAR), "local-sgd:steps=3", 2 * (3 + 2 * 0.1) + 0.1),
    "shared memory": (machines(4, NARROW, link=link(9.0, 9.0)), "hogwild", 12 / 4),
    "a backup worker": (cluster({}, {}, {"compute": 5.5}), "backup", 5.5 + 1),
    "a death": (cluster({}, {"die": 2.5}), "async", 10),
    "a join": (cluster({}, {"join": 4.0}), "async", 8),
}


@pytest.mark.parametrize(("described", "strategy", "seconds"), TIMES.values(), ids=TIMES)
def test_a_run_takes_as_long_as_its_parts(tmp_path, described, strategy, seconds):
    run = simulate(tmp_path, train, described, strategy).finished()
    assert (run.result, run.seconds) == (12, approx(seconds))


def test_the_barriers_between_epochs_take_five_round_trips(tmp_path):
    run = simulate(tmp_path, partial(train, epochs=3), machines(4, link=FAR), EQUAL).finished()
    assert run.events("update")[-1]["time"] == approx(35 * 0.45 + 0.25 + 2 * 5 * 0.2)


def test_two_servers_are_one_with_twice_the_bandwidth(tmp_path):
    two = simulate(tmp_path, train, machines(4, link(1.0)), "async", servers=2)
    one = simulate(tmp_path, train, machines(4, link(0.5)), "async")
    assert two.seconds == approx(one.seconds) and one.seconds > 12 * 0.5


def test_a_measured_time_is_divided_by_the_speed(tmp_path):
    run = simulate(tmp_path, train, machines(1, compute=None, speed=4.0), batch_seconds=2.0)
    assert run.seconds == approx(12 * 0.5)


@pytest.mark.parametrize("workers", [2, 5])
def test_async_is_as_stale_as_there_are_other_workers(tmp_path, workers):
    run = simulate(tmp_path, train, machines(workers), "async")
    assert {c["staleness"] for c in run.contributions()[workers:]} == {workers - 1}


@pytest.mark.parametrize(
    ("strategy", "steps"),
    [("sync", 22), ("async", 20), ("downpour:push=2", 16), ("lbfgs", 12), ("hogwild", 20)],
)
def test_the_run_stops_at_its_duration(tmp_path, strategy, steps):
    run = simulate(tmp_path, partial(train, epochs=9), machines(4), strategy, duration=5.6)
    assert (run.finished().result, run.seconds) == (
        approx(steps, abs=4 * ("down" in strategy)),
        5.6,
    )
    last = run.events("evaluation")[-1]
    assert last["steps"] == run.result and last["time"] <= 5.6


@pytest.mark.parametrize("duration", [0.05, 3.65, 3.7])
def test_the_duration_may_end_while_grants_are_on_their_way(tmp_path, duration):
    described = machines(4, link=FAR)  # the epoch's last update is at 3.6 s
    run = simulate(tmp_path, partial(train, epochs=2), described, "async", duration=duration)
    assert run.result == (12 if duration > 1 else 0)
    assert run.finished() if duration > 1 else run.failed_with("no update was made")


def test_evaluations_follow_the_virtual_clock(tmp_path):
    run = simulate(tmp_path, train, machines(1), evaluate_every=2.6)
    expected = [(0, 0), (2.6, 2), (5.2, 5), (7.8, 7), (10.4, 10), (12, 12)]
    assert [(e["time"], e["steps"]) for e in run.events("evaluation")] == expected


def test_a_run_of_many_short_epochs_reports_its_progress(tmp_path):
    run = simulate(tmp_path, partial(train, batches=2, epochs=40), machines(1))
    assert sum("simulated:" in line for line in run.lines) >= 8
