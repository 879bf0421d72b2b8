"""A time limit, and scripts that count steps and not epochs."""

from functools import partial

import torch.nn.functional as F
from live.test_loop import problem
from sim.simulating import machines, simulate

import paceline


def until_steps(heeds_stopped):
    model, optimizer, loader = problem()
    with paceline.join(model, optimizer) as run:
        while run.steps < 1000 and not (heeds_stopped and run.stopped):
            for x, y in run.batches(loader):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
    return run.steps


def test_a_while_loop_ends_by_stopped(tmp_path):
    run = simulate(tmp_path, partial(until_steps, True), machines(1), duration=7.5)
    assert run.finished().result == len(run.events("update")) >= 7


def test_one_that_ignores_it_is_told(tmp_path):
    run = simulate(tmp_path, partial(until_steps, False), machines(1), duration=7.5)
    run.failed_with("run.stopped")


def test_a_limit_that_allows_no_update_is_an_error(tmp_path):
    run = simulate(tmp_path, partial(until_steps, True), machines(1), duration=0.5)
    run.failed_with("no update was made in 0.5 s")
